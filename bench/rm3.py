"""Feature preprocessing at the shape of RM3 in the PreSto paper (arXiv 2406.14571)."""

import torch
from torch import Tensor, nn

CONTESTANTS = ("eager", "inductor", "inductor-autotuned", "strop")
DENSE, BUCKETIZED, BORDERS, LISTS, LENGTH, ROWS = 504, 42, 1024, 42, 20, 500_000

Lists = list[tuple[Tensor, Tensor]]


def batch(rows: int) -> tuple[Tensor, Lists]:
    offsets = torch.arange(rows + 1) * LENGTH
    lists = [(torch.randint(0, 2**62, (rows * LENGTH,)), offsets.clone()) for _ in range(LISTS)]
    return torch.rand(rows, DENSE) * 1000 + 1, lists


def _borders() -> Tensor:
    """Distinct, so that torch's search gives the same buckets."""
    return (torch.rand(BUCKETIZED, BORDERS) + 0.5).cumsum(1)


def _fold(k: Tensor, shift: int) -> Tensor:
    """k xor its logical shift."""
    return k ^ ((k >> shift) & ((1 << (64 - shift)) - 1))


def _hash(ids: Tensor, salt: int) -> Tensor:
    odd = 0x9DDFEA08EB382D69 - 2**64
    k = _fold(_fold(_fold(ids * (2**21 - 1) - 1, 24) * 265, 14) * 21, 28) * (2**31 + 1)
    return _fold((_fold((k ^ salt) * odd, 47) ^ salt) * odd, 47) * odd % ROWS


class InTorch(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("borders", _borders())

    def forward(self, dense: Tensor, lists: Lists) -> tuple[Tensor, list[Tensor], Lists]:
        columns = dense[:, :BUCKETIZED].T.contiguous()
        buckets = torch.searchsorted(self.borders, columns, out_int32=True)
        hashed = [(_hash(ids, k), offsets) for k, (ids, offsets) in enumerate(lists)]
        return dense.log(), list(buckets), hashed


class WithTransforms(nn.Module):
    def __init__(self) -> None:
        from strop.features import Transforms

        super().__init__()
        steps = {"dense": {"op": "log"}}
        steps |= {f"d{k}": {"op": "bucketize", "borders": row} for k, row in enumerate(_borders())}
        steps |= {
            f"l{k}": {"op": "sigrid_hash", "salt": k, "max_value": ROWS} for k in range(LISTS)
        }
        self.transforms = Transforms({key: {"input": key, "steps": [steps[key]]} for key in steps})

    def forward(self, dense: Tensor, lists: Lists) -> tuple[Tensor, list[Tensor], Lists]:
        features = {"dense": dense} | {f"d{k}": dense[:, k] for k in range(BUCKETIZED)}
        out = self.transforms(features | {f"l{k}": each for k, each in enumerate(lists)})
        buckets = [out[f"d{k}"] for k in range(BUCKETIZED)]
        return out["dense"], buckets, [out[f"l{k}"] for k in range(LISTS)]
