"""What the allocators are measured on. Every process builds the same weights and inputs from the same seeds."""

import random
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import networks
import torch
from networks import Setting


class Scenario(ABC):
    def prepare(self) -> None:  # noqa: B027
        """Untimed, before each pass."""

    @abstractmethod
    def run(self) -> None:
        """One timed pass."""

    @abstractmethod
    def results(self) -> list[Any]:
        """The tensors by which the last pass is compared between allocators."""

    def close(self) -> None:  # noqa: B027
        """End any threads."""


def token_batches(at: Setting, model: Any, count: int, rows: tuple[int, int], length: tuple[int, int]) -> list[Any]:
    """Batches in host memory, whose shapes are drawn from two ranges."""
    shapes = [(at.scaled(random.randint(*rows)), at.scaled(random.randint(*length), least=4)) for _ in range(count)]
    return [torch.randint(3, model.config.vocab_size, shape) for shape in shapes]


def row_sums(tensor: Any) -> Any:
    """Sums of the bits, which are exact in any order and need no temporary."""
    return tensor.detach().view(torch.int32).sum(-1, dtype=torch.int32)


class Bert(Scenario):
    """Answers batches of varying size, and reads each answer before the next."""

    def __init__(self, at: Setting, batches: int, most_rows: int = 256) -> None:
        self.device = at.device
        self.model = networks.bert_large(at)
        self.batches = token_batches(at, self.model, batches, (1, most_rows), (32, 512))
        self.answers: list[Any] = []

    def answer(self, batch: Any) -> Any:
        return self.model(input_ids=batch.to(self.device)).pooler_output.cpu()

    def run(self) -> None:
        self.answers = [self.answer(batch) for batch in self.batches]

    def results(self) -> list[Any]:
        return self.answers


class Server(Bert):
    """Deals the batches to threads with a stream each, and lets only a few be in flight."""

    def __init__(self, at: Setting, batches: int, threads: int, in_flight: int) -> None:
        super().__init__(at, batches, most_rows=128)
        self.threads = [(ThreadPoolExecutor(1), torch.cuda.Stream()) for _ in range(threads)]
        self.room = threading.Semaphore(in_flight)

    def answer_on(self, stream: Any, batch: Any) -> Any:
        try:
            with torch.cuda.stream(stream):
                return self.answer(batch)
        finally:
            self.room.release()

    def run(self) -> None:
        pending = []
        for number, batch in enumerate(self.batches):
            thread, stream = self.threads[number % len(self.threads)]
            self.room.acquire()
            pending.append(thread.submit(self.answer_on, stream, batch))
        self.answers = [request.result() for request in pending]

    def close(self) -> None:
        for thread, _ in self.threads:
            thread.shutdown()


class Llama(Scenario):
    """Generates greedily from batches of prompts."""

    def __init__(self, at: Setting, batches: int, new_tokens: int) -> None:
        self.device, self.new_tokens = at.device, new_tokens
        self.model = networks.llama_1b(at)
        self.prompts = token_batches(at, self.model, batches, (1, 32), (64, 1024))
        self.outputs: list[Any] = []
        # The chosen tokens alone would hide small differences.
        self.model.lm_head.register_forward_hook(lambda _layer, _input, logits: self.outputs.append(row_sums(logits)))

    def run(self) -> None:
        self.outputs = []
        for prompt in self.prompts:
            tokens = prompt.to(self.device)
            text = self.model.generate(
                input_ids=tokens,
                attention_mask=torch.ones_like(tokens),
                min_new_tokens=self.new_tokens,
                max_new_tokens=self.new_tokens,
                do_sample=False,
                pad_token_id=0,
            )
            self.outputs.append(text.cpu())

    def results(self) -> list[Any]:
        return self.outputs


class Training(Scenario):
    """AdamW steps under autocast, one for each batch. Each pass goes on from the weights of the last."""

    def __init__(self, at: Setting, model: Any, batches: list[Any]) -> None:
        self.device, self.model, self.batches = at.device, model, batches
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        self.losses: list[Any] = []

    @abstractmethod
    def loss(self, batch: Any) -> Any: ...

    def run(self) -> None:
        self.losses = []
        for batch in self.batches:
            with torch.autocast(torch.device(self.device).type, dtype=torch.bfloat16):
                loss = self.loss(batch)
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.losses.append(loss.detach())

    def results(self) -> list[Any]:
        weights = [row_sums(weight.reshape(-1)) for weight in self.model.parameters()]
        return [torch.stack(self.losses), torch.stack(weights)]


class Gpt2(Training):
    def __init__(self, at: Setting, batches: int) -> None:
        model = networks.gpt2(at)
        super().__init__(at, model, token_batches(at, model, batches, (4, 12), (128, 512)))

    def loss(self, batch: Any) -> Any:
        text = batch.to(self.device)
        return self.model(input_ids=text, labels=text).loss


class ResNet(Training):
    def __init__(self, at: Setting, batches: int) -> None:
        shapes = [
            (at.scaled(random.randint(32, 96), least=2), at.scaled(32 * random.randint(5, 8), least=33))
            for _ in range(batches)
        ]
        super().__init__(at, networks.resnet50(at), shapes)

    def loss(self, batch: Any) -> Any:
        count, side = batch
        images = torch.randn(count, 3, side, side, device=self.device)
        return torch.nn.functional.cross_entropy(self.model(images), torch.randint(1000, (count,), device=self.device))


class Empty(Scenario):
    """Makes and drops tensors of 256 bytes to 8 MiB."""

    def __init__(self, at: Setting, calls: int) -> None:
        self.device = torch.device(at.device)
        self.lengths = [64 << random.randrange(16) for _ in range(calls)]

    def run(self) -> None:
        empty, device = torch.empty, self.device
        for length in self.lengths:
            empty(length, device=device)

    def results(self) -> list[Any]:
        return []


class Graphs(Scenario):
    """Replays a graph of Llama for each batch size, on new tokens. The first pass captures them, into one pool."""

    def __init__(self, at: Setting, batches: list[int], tokens: int) -> None:
        self.model = networks.llama_1b(at)
        length = at.scaled(tokens, least=4)
        self.inputs = [torch.zeros(rows, length, dtype=torch.long, device=at.device) for rows in batches]
        # Given a finished mask, transformers reads no tensor on the host, which a capture forbids.
        self.mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=at.device).tril()
        self.graphs: list[tuple[Any, Any]] = []
        # cuBLAS keeps a workspace for each stream, which would otherwise count as the graphs' memory.
        self.stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            for batch in self.inputs:
                self.forward(batch)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def forward(self, batch: Any) -> Any:
        return self.model(input_ids=batch, attention_mask=self.mask, use_cache=False, logits_to_keep=1).logits

    def prepare(self) -> None:
        if not self.graphs:
            pool = torch.cuda.graph_pool_handle()
            for batch in self.inputs:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool=pool, stream=self.stream):
                    self.graphs.append((graph, self.forward(batch)))
        for batch in self.inputs:
            batch.random_(3, self.model.config.vocab_size)

    def run(self) -> None:
        for graph, _ in self.graphs:
            graph.replay()

    def results(self) -> list[Any]:
        return [logits for _, logits in self.graphs]


class Load(Scenario):
    """Loads a file into an allocator that has given its memory back."""

    def __init__(self, at: Setting, path: str, load_file: Callable[..., Any]) -> None:
        self.device, self.path, self.load_file = at.device, path, load_file
        self.tensors: dict[str, Any] = {}

    def prepare(self) -> None:
        size = sum(tensor.nbytes for tensor in self.tensors.values())
        self.tensors = {}
        torch.cuda.empty_cache()
        if size and (kept := torch.cuda.memory_reserved()) > size // 10:
            raise RuntimeError(f"the allocator is not cold: it keeps {kept} bytes after empty_cache")

    def run(self) -> None:
        self.tensors = self.load_file(self.path, device=self.device)

    def results(self) -> list[Any]:
        return [row_sums(self.tensors[name]) for name in sorted(self.tensors)]


SCENARIOS: dict[str, Callable[..., Scenario]] = {
    "bert": Bert,
    "server": Server,
    "llama": Llama,
    "gpt2": Gpt2,
    "resnet": ResNet,
    "empty": Empty,
    "graphs": Graphs,
    "load": Load,
}
