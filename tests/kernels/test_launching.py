"""What CUDA's driver is given: a cubin with the op's name, and launches in its own structs."""

import ctypes
import re
import subprocess
import tempfile
import threading
import unittest
from pathlib import Path
from unittest import mock

import torch
from cuda.bindings import driver

import torch_native
from examples.expert_sum import ScaledSum
from tests.support import GpuTest, OpTest, configs, meta, python_route
from torch_native import caps, explain
from torch_native.runtime import cubins, interpreted, kernel_cache

CLUSTER = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
DEPENDENT = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION


def as_cuda_reads_it(launched):
    config = driver.CUlaunchConfig(_ptr=ctypes.addressof(launched))
    addresses = [ctypes.addressof(launched.attributes[number]) for number in range(config.numAttrs)]
    values = {each.id: each.value for each in (driver.CUlaunchAttribute(_ptr=address) for address in addresses)}
    cluster = values[CLUSTER].clusterDim if CLUSTER in values else None
    return {
        "grid": (config.gridDimX, config.gridDimY, config.gridDimZ),
        "block": (config.blockDimX, config.blockDimY, config.blockDimZ),
        "cluster": (cluster.x, cluster.y, cluster.z) if cluster else (1, 1, 1),
        "shared_bytes": config.sharedMemBytes,
        "dependent": DEPENDENT in values and values[DEPENDENT].programmaticStreamSerializationAllowed == 1,
        "stream": int(config.hStream),
    }


def normalize(x):
    return x / x.square().sum(-1, keepdim=True).sqrt()


def named_calls(device):
    x = torch.ones(4, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    weight = x[0].detach().requires_grad_()
    with torch_native.enabled():
        y = torch.nn.functional.layer_norm(x, [64], weight)
        torch.autograd.grad(y, [x, weight], y)
    y = torch_native.fuse(normalize)(x)
    torch.autograd.grad(y, x, y)
    torch_native.reduce(x.detach().float(), ScaledSum(2.0), 1)
    torch_native.fill_(torch.empty(64, dtype=torch.int32, device=device), 1)


NAMES = {
    "torch_native_layer_norm_bf16",
    "torch_native_layer_norm_backward_bf16",
    "torch_native_normalize_bf16",
    "torch_native_normalize_backward_bf16",
    "torch_native_ScaledSum_fp32",
    "torch_native_fill_int32",
}


class Launches(OpTest):
    def test_both_routes_launch_what_the_plan_says(self):
        calls = ("sum", torch.empty(4, 20000), 1), ("sum", torch.empty(1 << 22)), ("cat", [torch.empty(40960)] * 3)
        launches = [launch for call in calls for launch in torch_native.explain(*call).plan.launches]
        for name in ("cluster", "dependent", "grid_y"):
            self.assertGreater(len({getattr(launch, name) for launch in launches}), 1)
        expected = [
            {
                "grid": (launch.grid // launch.grid_y, launch.grid_y, 1),
                "block": (launch.block, 1, 1),
                "cluster": (launch.cluster, 1, 1),
                "shared_bytes": launch.shared_bytes,
                "dependent": launch.dependent,
            }
            for launch in launches
        ]
        found = []

        def run(stream, launched, *unused):
            found.append(as_cuda_reads_it(launched))
            self.assertEqual(found[-1].pop("stream"), id(stream))

        with mock.patch.object(interpreted, "_run", run), mock.patch("torch_native.interpreter.GlobalMemory"):
            for name, *args in calls:
                getattr(torch_native, name)(*args)
            for name, *args in calls:
                python_route(name, *args)
        self.assertEqual(found, expected * 2)

    def test_a_kernel_is_loaded_by_the_name_of_its_op(self):
        loads = self.watch_runs()
        named_calls("cpu")
        self.assertEqual({call.args[1] for call in loads.call_args_list}, NAMES)


class Renaming(unittest.TestCase):
    def test_every_symbol_and_section_follows(self):
        artifact = kernel_cache.artifact(configs("sum", meta(3, 64), 1)[0], "sm_90a")
        for name, expected in (("torch_native_<lambda>_fp16", "torch_native__lambda__fp16"), ("x" * 999, "x{100,200}")):
            image, symbol = cubins.renamed(artifact, name)
            self.assertRegex(symbol.decode(), f"^{expected}$")
            with tempfile.NamedTemporaryFile() as file:
                Path(file.name).write_bytes(image)
                listing = subprocess.run(["readelf", "-WSs", file.name], capture_output=True, text=True).stdout
            self.assertEqual(re.findall(r"FUNC +GLOBAL .* (\S+)", listing), [symbol.decode()])
            self.assertIn(f".text.{symbol.decode()} ", listing)
            self.assertNotIn("cutlass", listing)


class OnDevice(GpuTest):
    def test_a_profiler_shows_the_op_the_direction_and_the_dtype(self):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as run:
            named_calls("cuda")
            torch.cuda.synchronize()
        names = {event.name for event in run.events() if event.name.startswith("torch_native_")}
        self.assertEqual(names, NAMES | {"torch_native_layer_norm_backward_bf16_merge"})

    def test_a_thread_that_has_no_context_yet(self):
        x = self.random(4, 64)
        expected = torch_native.sum(x, 1)
        found = []
        for work in (lambda: torch_native.sum(x, 1), lambda: python_route("sum", x, 1)[0]):
            thread = threading.Thread(target=lambda work=work: found.append(work()))
            thread.start()
            thread.join()
        torch.testing.assert_close(found, [expected] * 2, rtol=0, atol=0)

    def test_against_the_occupancy_api(self):
        def checked(status, result):
            self.assertEqual(status, driver.CUresult.CUDA_SUCCESS)
            return result

        torch.zeros(1, device="cuda")
        for op, dim in (("sum", 1), ("sum", 0), ("var", 0)):
            ptx = kernel_cache.artifact(
                explain(op, meta(8192, 8191), dim).plan.launches[0].config, caps().architecture
            ).ptx
            ptx = re.sub(r"\.version \S+", ".version 8.7", ptx)  # the DSL may be newer than the driver
            module = checked(*driver.cuModuleLoadData(ptx.encode() + b"\0"))
            function = checked(*driver.cuModuleGetFunction(module, ptx.split(".entry ")[1].split("(")[0].encode()))
            registers = checked(
                *driver.cuFuncGetAttribute(driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS, function)
            )
            for threads in (1, 32, 33, 96, 128, 200, 256, 384, 512):
                for shared in (0, 1, 7000, 20000, 48 << 10):
                    expected = checked(*driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared))
                    self.assertEqual(
                        caps().blocks_per_sm(threads, registers, shared), expected, (threads, registers, shared)
                    )
