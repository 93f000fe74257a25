"""Strop against its peers on the reference workloads. Run `python -m bench --help`."""

import os

os.environ.setdefault("STROP_CACHE_DIR", "")  # The time to the first result includes a capture.
# OpenVINO, NNCF and ONNX Runtime all send telemetry by default, from import on.
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1", ORT_DISABLE_TELEMETRY="1")
