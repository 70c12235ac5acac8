import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from nbmonitor.capture.workers import loading_behind
from tests.support.loaders import Faulty, error_from, fail

both_sides = pytest.mark.parametrize("num_workers", [0, 2])


def failed_batch(dataset, **options):
    return loading_behind(error_from(DataLoader(dataset, **options))).failed_batch


def dead_worker(dataset, **options):
    (worker,) = loading_behind(error_from(DataLoader(dataset, num_workers=2, **options))).dead
    return worker


class OneByOne(Faulty):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class AllAtOnce(Faulty):
    def __getitems__(self, indices):
        return [self[index] for index in sorted(indices)]


class SortsInPlace(Faulty):
    def __getitems__(self, indices):
        indices.sort(reverse=True)
        return [self[index] for index in indices]


class PeeksFirst(Faulty):
    def __getitems__(self, indices):
        if next(iter(indices)) == 20:
            fail(self.how)
        return [0]


@both_sides
def test_the_sample_is_known_through_shuffling(num_workers):
    batch = failed_batch(Faulty("raise"), batch_size=4, shuffle=True, num_workers=num_workers)

    assert batch.key == 22
    assert len(batch.keys) == 4


@both_sides
@pytest.mark.parametrize("kind", [Faulty, OneByOne])
def test_the_sample_is_known_through_subsets_of_subsets(num_workers, kind):
    dataset = Subset(Subset(kind("raise"), range(10, 40)), list(range(5, 30)))

    assert failed_batch(dataset, batch_size=4, num_workers=num_workers).key == 22 - 10 - 5


@pytest.mark.parametrize("kind", [AllAtOnce, SortsInPlace, PeeksFirst])
def test_no_sample_is_blamed_where_only_the_batch_is_known(kind):
    raised = failed_batch(kind("raise"), batch_size=4)
    crashed = dead_worker(kind("kill"), batch_size=4).batch

    assert raised.key is crashed.key is None
    assert sorted(raised.keys) == sorted(crashed.keys) == [20, 21, 22, 23]


@both_sides
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": None},
        {"batch_size": 4, "sampler": torch.arange(40)},
        {"batch_sampler": np.arange(40).reshape(10, 4)},
        {"batch_size": 23},
    ],
    ids=["unbatched", "tensor keys", "array batches", "last of its batch"],
)
def test_any_sampler_will_do(num_workers, options):
    assert failed_batch(Faulty("raise"), num_workers=num_workers, **options).key == 22


def test_a_key_that_is_no_index_is_kept_as_its_repr():
    assert failed_batch({"a": 1}, sampler=["a", "b"], batch_size=2).key == "'b'"


@both_sides
def test_a_failure_to_collate_blames_no_sample_and_describes_them_all(num_workers):
    dataset = [{"image": torch.zeros(3, size)} for size in (4, 4, 5)]

    batch = failed_batch(dataset, batch_size=3, num_workers=num_workers)

    assert (batch.collating, batch.key) == (True, None)
    assert [(sample[1].path, sample[1].shape) for sample in batch.samples][-1] == ("['image']", (3, 5))


def test_each_error_of_one_worker_keeps_its_own_sample():
    batches = iter(DataLoader({0: 0, 3: 3}, sampler=range(4), batch_size=2, num_workers=1))

    assert [loading_behind(error_from(batches)).failed_batch.key for _ in range(2)] == [1, 2]


@both_sides
def test_a_stream_has_no_keys_but_its_file_is_known(num_workers):
    class Stream(IterableDataset):
        def __iter__(self):
            for shard in ("a.tar", "b.tar"):
                yield 1 / (shard == "a.tar")

    batch = failed_batch(Stream(), batch_size=4, num_workers=num_workers)

    assert (batch.keys, batch.paths) == ((), ("b.tar",))


@pytest.mark.parametrize(
    ("how", "exit_code"), [("kill", -9), ("segfault", -11), ("abort", -6), ("os._exit", 3), ("sys.exit", 3)]
)
def test_a_dead_worker_leaves_its_sample(how, exit_code):
    worker = dead_worker(Faulty(how), batch_size=4)

    assert (worker.number, worker.exit_code, worker.batch.key) == (1, exit_code, 22)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_crash_leaves_the_workers_own_stack(method):
    dataset = Subset(Subset(Faulty("segfault"), range(40)), range(20, 40))

    worker = dead_worker(dataset, batch_size=4, multiprocessing_context=method)

    assert worker.batch.key == 2
    assert worker.stack[0].function == "fetch"
    assert [line.function for line in worker.stack[-3:]] == ["__getitem__", "fail", "string_at"]
    assert not any("nbmonitor/capture" in line.file for line in worker.stack)


def test_a_crash_in_a_file_with_accents_names_that_file():
    source = compile("lambda _: fail('segfault')", "données.py", "eval")
    worker = dead_worker(Faulty(length=1), collate_fn=eval(source))

    assert "données.py" in [line.file for line in worker.stack]


def test_persistent_workers_are_followed_into_later_epochs():
    order = [0, 1]
    loader = DataLoader(Faulty("kill"), sampler=order, num_workers=1, persistent_workers=True)
    list(loader)
    order.append(22)

    (worker,) = loading_behind(error_from(loader)).dead

    assert (worker.batch.key, worker.batches) == (22, 5)


def test_a_loader_inside_a_dataset_does_not_overwrite_the_record():
    class Nested(Faulty):
        def __getitem__(self, index):
            list(DataLoader(range(3)))
            return super().__getitem__(index)

    assert dead_worker(Nested("kill"), batch_size=4).batch.key == 22


def test_an_error_from_elsewhere_has_no_loading():
    assert loading_behind(error_from(1 / value for value in [0])) is None
