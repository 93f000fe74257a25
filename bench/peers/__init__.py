"""The engines that generation is measured against."""
