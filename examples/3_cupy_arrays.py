"""CuPy arrays go in and out through DLPack, with no copy, and the launch is on CuPy's stream. It needs a GPU."""

import cupy
import torch

compiled = torch.compile(lambda x, total: total.add_(x).softmax(-1), backend="vdcores")


def on_cupy(*arrays):
    with torch.cuda.stream(torch.cuda.ExternalStream(cupy.cuda.get_current_stream().ptr)):
        return cupy.from_dlpack(compiled(*map(torch.from_dlpack, arrays)))


with cupy.cuda.Stream(non_blocking=True):
    x, total = cupy.ones((4, 256), cupy.float32), cupy.zeros((4, 256), cupy.float32)
    print("a row sums to", on_cupy(x, total)[0].sum(), "and the total, written in place, is", total[0, 0])
