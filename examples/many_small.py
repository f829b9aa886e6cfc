"""Times many 64x123x6 products run in a loop, on streams, in a graph and as one batch.

A small kernel ends before the host can launch the next, so streams do not help. A graph removes
the host's time, and a batch removes the launches too.
"""

import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import cutlass_ops

Product = Callable[[Tensor, Tensor], Tensor]
Results = Tensor | Sequence[Tensor]
Route = Callable[[Product, Tensor, Tensor], Callable[[], Results]]

COUNT, STREAMS, REPEATS = 1000, 4, 9


def in_a_loop(product: Product, a: Tensor, b: Tensor) -> Callable[[], Results]:
    pairs = list(zip(a, b, strict=True))
    return lambda: [product(*pair) for pair in pairs]


def on_streams(product: Product, a: Tensor, b: Tensor) -> Callable[[], Results]:
    parts = zip(a.chunk(STREAMS), b.chunk(STREAMS), strict=True)
    loops = [(torch.cuda.Stream(), in_a_loop(product, *part)) for part in parts]

    def run() -> Results:
        results: list[Tensor] = []
        for stream, loop in loops:
            with torch.cuda.stream(stream):
                results += loop()
        return results

    return run


def in_a_graph(product: Product, a: Tensor, b: Tensor) -> Callable[[], Results]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = in_a_loop(product, a, b)()

    def run() -> Results:
        graph.replay()
        return results

    return run


def as_one_batch(product: Product, a: Tensor, b: Tensor) -> Callable[[], Results]:
    return lambda: product(a, b)


def microseconds_each(run: Callable[[], Results], expected: Tensor) -> float:
    times = []
    for _ in range(REPEATS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        results = run()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        torch.testing.assert_close(torch.stack(list(results)), expected)
        del results
    return statistics.median(times) * 1e6 / COUNT


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This example times a CUDA GPU, and there is none.")
    a = torch.randn(COUNT, 64, 6, device="cuda", dtype=torch.float16)
    b = torch.randn(COUNT, 6, 123, device="cuda", dtype=torch.float16)
    expected = (a.double() @ b.double()).half()
    print(f"For each of {COUNT} products{'gemm':>12}{'torch':>12}")
    routes: list[Route] = [in_a_loop, on_streams, in_a_graph, as_one_batch]
    for route in routes:
        products: list[Product] = [cutlass_ops.gemm, torch.matmul]
        times = [microseconds_each(route(product, a, b), expected) for product in products]
        print(
            f"{route.__name__.replace('_', ' '):<25}", *(f"{us:>9.3f} us" for us in times), sep=""
        )


if __name__ == "__main__":
    main()
