"""Libraries word one failure in their own ways. What they speak of decides, and a near miss gets no card."""

import re

import pytest

from nbmonitor.diagnose.vocabulary import error_about
from tests.diagnose.support import cards_for, error, evidence, ids_for

TORCH = "/env/site-packages/torch"
IN_MODEL = f"{TORCH}/nn/modules/module.py"
IN_DATASET = f"{TORCH}/utils/data/_utils/fetch.py"

GUILTY = {
    "amp-misuse": ["MisconfigurationException: AMP and the LBFGS optimizer cannot be combined"],
    "autograd-graph-freed": ["RuntimeError: Trying to backward through the graph"],
    "autograd-no-grad": ["RuntimeError: cannot register a hook on a tensor that doesn't require gradient"],
    "checkpoint-corrupt": ["ValueError: the weights file moths.pt is damaged"],
    "checkpoint-keys": ["RuntimeError: Missing keys in state dict: head.bias"],
    "checkpoint-weights-only": ["UnpicklingError: moths.Config was not an allowed global by default"],
    "collate-type": ["TypeError: batch must contain tensors, numbers, dicts or"],
    "cudnn-mismatch": ["RuntimeError: cuDNN version 8100 is incompatible with this build"],
    "device-mismatch": [
        "RuntimeError: warp(): the images must all be on the same device",
        "AssertionError: the boxes must be CUDA tensors",
        "RuntimeError: Input type (XPUFloatType) and weight type (torch.FloatTensor) should be the same",
    ],
    "device-side-assert": ["RuntimeError: the sort failed with cudaErrorAssert"],
    "disk-full": ["OSError: [Errno 122] Der zugewiesene Plattenplatz ist überschritten"],
    "driver-too-old": ["RuntimeError: your NVIDIA driver is out of date"],
    "dtype-mismatch": [
        "TypeError: the image should be a float tensor, and is torch.uint8",
        "RuntimeError: warp(): the dtypes of image and grid must match",
    ],
    "empty-dataset": [
        "ValueError: the training set contains no samples",
        "OSError: found 0 images in moths/",
    ],
    "gpu-arch-unsupported": ["ValueError: these kernels need a compute capability of at least 8.0"],
    "gpu-out-of-memory": [
        "RuntimeError: the GPU ran Out Of Memory",
        "MemoryError: std::bad_alloc: out_of_memory: CUDA error in the pool",
    ],
    "host-out-of-memory": ["memory allocation of 4096 bytes failed"],
    "label-out-of-range": ["ValueError: a label of 12 is larger than num_classes"],
    "library-abi-mismatch": ["ValueError: numpy.flatiter size changed, may indicate binary incompatibility"],
    "library-not-found": ["ImportError: libwarp.so.2: Impossible d'ouvrir le fichier d'objet partagé"],
    "nan-loss": [
        "RuntimeError: a non-finite norm came out of clip_grad_norm_",
        "FloatingPointError: the boxes contain Inf/NaN, so training has diverged",
        "ValueError: Expected parameter loc (Tensor of shape (8, 2)) of distribution Normal() to satisfy "
        "the constraint Real(), but found invalid values:\ntensor([[nan, nan],",
    ],
    "no-gpu": [
        "AssertionError: this script needs a GPU",
        "RuntimeError: CUDA was requested but not detected",
    ],
    "shape-mismatch": ["EinopsError: Shape mismatch, 9 != 8"],
    "shared-memory-full": ["NCCL WARN failed to extend /dev/shm/nccl-x to 4096 bytes"],
    "too-many-open-files": ["OSError: [Errno 24] Zu viele offene Dateien"],
    "worker-cuda-fork": ["RuntimeError: CUDA has been initialized before the launcher could fork"],
    "worker-exited": ["RuntimeError: DataLoader 2 workers exit unexpectedly"],
    "worker-timeout": ["RuntimeError: DataLoader timed out"],
}
GUILTY_IN_A_DATASET = {
    "corrupt-sample": ["ValueError: unable to decode moths/17.webp", "OSError: record 9 is truncated"],
    "missing-sample": ["ValueError: could not find the image moths/17.jpg"],
    "worker-cuda-fork": ["RuntimeError: HIP error: initialization error"],
}
INNOCENT = [
    "RuntimeError: Unsupported class file major version 61",
    "ValueError: the argument num_classes must be larger than 1 for these labels",
    "ValueError: a checkpoint's name must not be truncated",
    "ValueError: this recipe needs GPU memory of 20 GB",
    "ValueError: cannot convert float NaN to integer",
    "ValueError: the dtype setting must be a string, and is torch.float16",
    "TypeError: cannot assign 'torch.FloatTensor' as parameter 'weight' (a Parameter is expected)",
    "RuntimeError: the archive and its folder are on different devices",
    "ImportError: libwarp.so.2: cannot allocate memory in static TLS block",
]


def each(wordings):
    return [(card_id, message) for card_id, messages in wordings.items() for message in messages]


@pytest.mark.parametrize(("card_id", "message"), each(GUILTY))
def test_a_librarys_own_words(card_id, message):
    assert ids_for(error(message, IN_MODEL)) == [card_id]


@pytest.mark.parametrize(("card_id", "message"), each(GUILTY_IN_A_DATASET))
def test_a_datasets_own_words(card_id, message):
    assert ids_for(error(message, IN_DATASET)) == [card_id]


@pytest.mark.parametrize("message", INNOCENT)
def test_a_near_miss_gets_no_card(message):
    assert not ids_for(error(message, IN_MODEL))


def test_topics_come_in_any_order_and_case_but_on_the_errors_own_line():
    pattern = re.compile(error_about("moth", "lamp", never="off"))
    assert pattern.search("OSError: the LAMP drew a moth")
    assert not pattern.search("OSError: the lamp is off, so no moth")
    assert not pattern.search("OSError: a lamp\nand a moth")


@pytest.mark.parametrize("printed", ["step_loss={}]", "Loss_G: {}", "loss = {}", "loss: [{}]", "loss is {}"])
def test_a_printed_loss_that_stays_nan(printed):
    def log(*values):
        return "\n".join(f"step {step}  {printed.format(value)}" for step, value in enumerate(values))

    assert ids_for(log(0.7, "nan", "nan")) == ["nan-loss"]
    assert not ids_for(log(0.7, "nan", 0.6))


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("Epoch 3  Loss nan", ["nan-loss"]),
        ("FutureWarning: Non-finite norm encountered in clip_grad_norm_; continuing", ["nan-loss"]),
        ("how do I plot a loss nan or not", []),
        ("{'loss': 0.0, 'grad_norm': nan}\n{'loss': 0.0, 'grad_norm': nan}", ["nan-loss"]),
        ("{'loss': 1.4, 'grad_norm': nan}", []),
        ("step 1 loss 0.4 val_loss nan loss_mask nan\nstep 2 loss 0.3 val_loss nan loss_mask nan", []),
        ("Skipping step. Attempted loss scale: 1, reducing to 1", ["loss-scale-collapse"]),
        ("Skipping step. Attempted loss scale: 4096, reducing to 4096", []),
        ("train.py ends with BrokenPipeError\uff1a[Errno 32] Broken pipe", ["broken-pipe"]),
        ("the upload after training ends with BrokenPipeError: [Errno 32] Broken pipe", []),
        ("`epoch 2`\n`Killed`", ["host-out-of-memory"]),
        ("In my DataLoader: GPUassert: initialization error", ["worker-cuda-fork"]),
        ("My DataLoader is fine. RuntimeError: CUDA driver initialization failed", ["no-gpu"]),
        ("invalid argument 0: Sizes of tensors must match except in dimension 0. Got 8", ["collate-size"]),
        ("Ran out of memory trying to allocate 64MiB", ["gpu-out-of-memory"]),
        ("\"add\" not implemented for 'torch.HalfTensor'", ["dtype-mismatch"]),
        ("ValueError: no valid files were listed for training", ["empty-dataset"]),
        ("Process finished with exit code 3221226505", ["native-crash"]),
    ],
)
def test_a_few_lines_without_frames(log, expected):
    assert ids_for(log) == expected


@pytest.mark.parametrize("line", ["Floating point exception", "free(): invalid pointer", "5it/s] Killed"])
def test_a_last_word_is_found_in_the_middle_of_a_long_log(line):
    chatter = "copying the next shard to the node\n" * 10_000
    assert ids_for(f"{chatter}{line}\n{chatter}") == ids_for(line) != []


def test_full_width_punctuation_is_quoted_as_it_is():
    line = "RuntimeError\uff1aCUDA error\uff1aout of memory"
    (card,) = cards_for(line)
    assert evidence(card)["Message"] == line


@pytest.mark.parametrize("last_line", ["", "AssertionError: Torch not com"])
def test_a_paste_that_stops_early_is_read_from_the_raise(last_line):
    source = 'raise AssertionError("Torch not compiled with CUDA enabled")'
    (card,) = cards_for(error(last_line, (f"{TORCH}/cuda/__init__.py", source)))
    assert (card.id, evidence(card)["Message"]) == ("no-gpu", source)
    assert not ids_for(error("KeyboardInterrupt", (f"{TORCH}/cuda/__init__.py", source)))


def test_the_pin_threads_own_traceback_is_enough():
    pinning = (
        '  File "torch/utils/data/_utils/pin_memory.py", line 28, in _pin_memory_loop\n    idx, data = r\n'
    )
    unpacking = "ValueError: not enough values to unpack (expected 2, got 0)"
    (card,) = cards_for(error(pinning + unpacking, "/usr/lib/python3.8/threading.py"))
    assert card.id == "pin-memory-thread-died"
    assert "torch 1.7" in card.cause


@pytest.mark.parametrize(
    ("file", "source", "expected"),
    [
        (f"{TORCH}/cuda/amp/grad_scaler.py", "assert outputs.is_cuda", ["amp-misuse"]),
        (f"{TORCH}/cuda/amp/grad_scaler.py", "assert isinstance(param, torch.Tensor)", []),
        ("net.py", "assert not torch.isnan(scores).any()", ["nan-loss"]),
        ("prices.py", "assert not math.isnan(price)", []),
        ("moths.py", "assert len(images) == len(masks) and len(images) > 0", ["empty-dataset"]),
    ],
)
def test_a_bare_assert_tells_by_its_source(file, source, expected):
    assert ids_for(error("AssertionError", (file, source))) == expected
