"""What only a GPU can show: huge tensors, streams, graphs and autocast."""

from concurrent.futures import ThreadPoolExecutor

import torch

import torch_native
from tests.support import GpuTest, random_matrices
from torch_native.dispatch.cards import forget_plans


class Huge(GpuTest):
    def tearDown(self):
        torch.cuda.empty_cache()

    def test_more_than_two_to_the_32_elements(self):
        size = 2**32 + 4099
        x = torch_native.fill_(torch.empty(size, dtype=torch.int8, device="cuda"), 1)
        x[2**31 + 1], x[-2] = 5, 9
        self.assertEqual(torch_native.sum(x).item(), size + 12)
        self.assertEqual(torch_native.argmax(x).item(), size - 2)
        matrix = x[-(2**32) :].view(2**20, 2**12)
        self.assertEqual(torch_native.sum(matrix, 1)[-2:].tolist(), [4096, 4104])
        self.assertEqual(torch_native.sum(matrix, 0)[-2:].tolist(), [2**20 + 12, 2**20])
        self.assertEqual(torch_native.amax(x[-(2**32) :].view(-1, 2), 1)[-2:].tolist(), [1, 9])
        joined = torch_native.cat([x[:3], x])
        self.assertEqual(
            (joined[2**31 + 4].item(), joined[-2].item(), torch_native.sum(joined).item()), (5, 9, size + 15)
        )

    def test_few_elements_at_offsets_past_two_to_the_31(self):
        view = torch.empty(3, 2**30 + 1, dtype=torch.bfloat16, device="cuda")[:, -100:].copy_(self.random(3, 100))
        for dim in (0, 1):
            self.assert_like_torch("sum", view, dim)
            self.assert_like_torch("cat", [view, view], dim)
        self.assertTrue((torch_native.fill_(view, 2) == 2).all())


class RandomShapes(GpuTest):
    def test_sums_of_every_size_are_exact(self):
        storage = torch.randint(-2, 3, (1 << 29,), device="cuda", dtype=torch.int8).bfloat16()
        for shape in (x.shape for x in random_matrices(400, torch.bfloat16) if x.numel() <= storage.numel()):
            x = storage[: shape.numel()].view(shape)
            for dim in (0, 1, None):
                expected = x.sum(dim, dtype=torch.float32).bfloat16()
                self.assertTrue(torch.equal(torch_native.sum(x, dim), expected), (shape, dim))


def work(x):
    return (
        torch_native.sum(x),
        torch_native.sum(x, 0),
        torch_native.mean(x[:, :64], 1),
        torch_native.cat([x, x.T.double(), x.half()]),
    )


class Streams(GpuTest):
    def integers(self):
        return torch.randint(-9, 9, (1500, 1500), device="cuda").float()

    def check(self, x, results):
        expected = x.sum(), x.sum(0), x[:, :64].mean(1), torch.cat([x, x.T.double(), x.half()])
        torch.testing.assert_close(results, expected, rtol=0, atol=0)

    def test_eight_threads_on_their_own_streams(self):
        def run(_):
            with torch.cuda.stream(torch.cuda.Stream()):
                for _ in range(10):
                    x = torch.zeros(1500, 1500, device="cuda")
                    torch.cuda._sleep(1_000_000)  # a kernel on any other stream would read the zeros
                    self.check(x, work(x.copy_(self.integers())))

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(run, range(8)))

    def test_a_graph_replays_with_changed_inputs_after_its_plans_are_evicted(self):
        x, value, graph = self.integers(), self.tensor(1), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results, filled = work(x), torch_native.fill(x, value)
        forget_plans()
        for number in range(3):
            x.copy_(self.integers()), value.fill_(number)
            graph.replay()
            self.check(x, results)
            self.assertTrue((filled == number).all())

    def test_a_cpu_value_is_checked(self):
        x = self.random(9, dtype=torch.int8)
        self.assertEqual(torch_native.fill_(x, torch.tensor(7)).tolist(), [7] * 9)
        self.assertRaisesRegex(RuntimeError, "overflow", torch_native.fill_, x, torch.tensor(300))
        self.assert_refused_like_torch("cat", [x, x.cpu()])

    def test_cat_and_fill_take_no_memory_beyond_the_output(self):
        x = self.integers()
        tensors = [x.T, x.half(), x[:, :1].expand_as(x)]
        for call in (lambda: torch_native.cat(tensors), lambda: torch_native.fill(x, x[0, 0])):
            torch.cuda.reset_peak_memory_stats()
            result = call()
            self.assertEqual(torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated())
            del result

    def test_autocast(self):
        for requires_grad in (False, True):
            x = self.random(4, 64, dtype=torch.bfloat16).requires_grad_(requires_grad)
            for _ in range(3):  # leaves a record that must not be replayed
                torch_native.sum(x, dim=1)
            with torch.autocast("cuda", torch.bfloat16):
                for name in ("sum", "mean", "amax", "var", "vector_norm"):
                    self.assert_like_torch(name, x, dim=1)
                self.assert_like_torch("sum", x.double())
                self.assert_like_torch("cat", [x, x])
                self.assert_like_torch("stack", [x, x.float()])
