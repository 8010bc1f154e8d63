"""Ordinary programs give the same bits as on PyTorch's own allocator."""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import gpumem.torch
import torch
import torch.distributed as dist
from kit import compared, convolutions, digest, expect_close, perceptron, scenario, train, transformer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset


def sentences(count):
    return (torch.randn(1 + 5 * i % 16, 8 + 37 * i % 120, 128, device="cuda") for i in range(count))


@compared()
def inference_and_training():
    model, outputs = transformer().eval(), []
    with torch.inference_mode():
        for i, batch in enumerate(sentences(30)):
            outputs.append(model(batch))
            if i % 7 == 0:
                torch.cuda.empty_cache()
    images = (torch.randn(4 + i, 3, 48, 48, device="cuda") for i in range(6))
    return {
        "inference": outputs,
        "training": train(transformer(), sentences(10)),
        "autocast": train(transformer(), sentences(10), autocast=True),
        "convolutions": train(convolutions(), images),
    }


@compared()
def threads_with_a_stream_each():
    model, batches = perceptron(), [torch.randn(50 + 97 * i, 256, device="cuda") for i in range(8)]
    torch.cuda.synchronize()

    def serve(batch):
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            total = torch.zeros(256, device="cuda")
            for rows in range(1, len(batch), 11):
                total = total + model(batch[:rows]).sum(0)
            return total.cpu()

    with ThreadPoolExecutor(len(batches)) as threads:
        return {"totals": list(threads.map(serve, batches))}


@scenario(limit="192MiB")
def cudnn_benchmark():
    """It chooses by timing, so its bits are not repeatable."""
    model, images = convolutions(), torch.randn(8, 3, 64, 64, device="cuda")
    want = model(images).detach()
    torch.backends.cudnn.benchmark = True
    torch.use_deterministic_algorithms(False)
    got = model(images.repeat(2, 1, 1, 1))  # a new shape, for which no plan is cached
    got.sum().backward()
    expect_close(got[:8].detach(), want)
    assert torch.cuda.max_memory_reserved() <= 192 << 20


class DropsATensor(Dataset):
    """Each forked worker frees its copy of a tensor on the GPU."""

    def __init__(self):
        self.rows, self.inherited = torch.randn(64, 256), torch.ones(1000, device="cuda")

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.inherited = None
        return self.rows[index]


@compared()
def forked_data_loader():
    data = DropsATensor()
    loader = DataLoader(data, batch_size=8, num_workers=2, pin_memory=True, multiprocessing_context="fork")
    batches = (batch.cuda(non_blocking=True) for _ in range(2) for batch in loader)
    return {"training": train(perceptron(), batches), "inherited": [data.inherited]}


def train_as_rank(backend, folder, rank, ranks):
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    torch.manual_seed(1)
    model = DistributedDataParallel(perceptron(), device_ids=[0], bucket_cap_mb=0.5)
    torch.manual_seed(2 + rank)
    _, weights = train(model, (torch.randn(16 + i, 256, device="cuda") for i in range(6)))
    torch.cuda.synchronize()
    dist.destroy_process_group()
    return weights


@compared()
def ddp_with_nccl():
    with tempfile.TemporaryDirectory() as folder:
        return {"weights": [train_as_rank("nccl", folder, 0, 1)]}


@compared()
def ddp_with_gloo():
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, torch.cuda.get_allocator_backend(), folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as second:
            try:
                weights = train_as_rank("gloo", folder, 0, 2)
                assert digest([weights]) in second.communicate(timeout=60)[0]
            finally:
                second.kill()
        assert second.returncode == 0
    return {"weights": [weights]}


if __name__ == "__main__":  # the second rank of ddp_with_gloo
    if sys.argv[1] == "gpumem":
        gpumem.torch.install()
    torch.use_deterministic_algorithms(True)
    print(digest([train_as_rank("gloo", sys.argv[2], 1, 2)]))
