"""Control groups, the limit on BLAS's threads, and forks while other threads compute."""

import contextlib
import itertools
import multiprocessing
import os
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import threadpoolctl

import psistats as ps
from psistats.gpy.accelerate import _one_library_thread
from psistats.system import machine

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

V2 = "30 1 0:2 {root} {folder} rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = """\
31 1 0:3 {root} {folder}/cpuset rw - cgroup cgroup rw,cpuset
32 1 0:4 {root} {folder}/cpu rw - cgroup cgroup rw,cpu,cpuacct
33 1 0:5 {root} {folder}/memory rw - cgroup cgroup rw,memory"""
V1_GROUPS = "3:cpuset:/\n2:cpu,cpuacct:/pod/job\n1:memory:/pod/job\n0::/"


def v1(group, quota, memory):
    return {
        f"cpu/{group}/cpu.cfs_quota_us": quota,
        f"cpu/{group}/cpu.cfs_period_us": 50000,
        f"memory/{group}/memory.limit_in_bytes": memory,
    }


def v2(group, quota, memory):
    return {f"{group}/cpu.max": f"{quota} 50000", f"{group}/memory.max": memory}


@pytest.mark.parametrize(
    ("groups", "mounts", "root", "files", "threads"),
    [
        ("0::/", V2, "/", v2(".", 125000, 10**6), 3),
        ("0::/", V2, "/", v2(".", 1000, 10**6), 1),
        ("0::/", V2, "/", v2(".", "max", 10**6), 64),
        ("0::/pod/job", V2, "/", v2("pod", 200000, 10**6) | v2("pod/job", "max", "max"), 4),
        ("0::/pod/job", V2, "/", v2("pod", 200000, 10**7) | v2("pod/job", 100000, 10**6), 2),
        (V1_GROUPS, V1, "/", v1("pod", 200000, 10**6) | v1("pod/job", -1, 2**63 - 4096), 4),
        (V1_GROUPS, V1, "/pod/job", v1(".", 100000, 10**6), 2),
        (V1_GROUPS, V1, "/pod", v1("job", 250000, 10**6) | v1("other", 50000, 10), 5),
    ],
    ids=range(8),
)
@needs_linux
def test_control_groups_cap_threads_and_memory(tmp_path, groups, mounts, root, files, threads):
    files = files | {"cgroup": groups, "mountinfo": mounts.format(root=root, folder=tmp_path)}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    def check():
        os.environ.pop("OMP_NUM_THREADS", None)
        os.sched_getaffinity, machine._PROCESS = lambda _: range(64), tmp_path
        machine.total_memory.cache_clear()
        machine._cpu_quota.cache_clear()
        assert (machine.default_threads(), machine.total_memory()) == (threads, 10**6)

    in_a_child(check)


def in_a_child(check):
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def blas_threads():
    pools = threadpoolctl.threadpool_info()
    return {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"}


def test_blas_is_found_limited_and_restored():
    with threadpoolctl.threadpool_limits(2, "blas"):
        with machine.one_blas_thread():
            assert blas_threads() == {1}
        assert blas_threads() == {2}


class Elsewhere:
    """A thread that stays alive, and enters or leaves contexts when it is told to."""

    def __init__(self, pool):
        self._pool, self._contexts = pool, contextlib.ExitStack()

    def call(self, function):
        return self._pool.submit(function).result(60)

    def enter(self, context, *arguments):
        self.call(lambda: self._contexts.enter_context(context(*arguments)))

    def leave(self):
        self.call(self._contexts.close)


@pytest.fixture
def others():
    """Three threads, while BLAS has three of its own and no thread has a limit on it."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(threadpoolctl.threadpool_limits(None))  # which restores it at the end
        setter = threading.Thread(target=threadpoolctl.threadpool_limits, args=(3, "blas"))
        setter.start()
        setter.join()
        threads = [Elsewhere(stack.enter_context(ThreadPoolExecutor(1))) for _ in range(3)]
        yield threads
        for thread in threads:
            thread.leave()


fits = pytest.mark.parametrize(
    "fit", [machine.one_blas_thread, _one_library_thread], ids=["ours", "GPy's"]
)


@fits
def test_overlapping_fits_restore_blas_when_the_last_ends(others, fit):
    for order in itertools.permutations(others):
        for thread in others:
            thread.enter(fit)
        for thread in order:
            assert blas_threads() == {1}
            thread.leave()
        assert blas_threads() == {3}


@fits
def test_overlapping_fits_restore_the_users_limit_around_the_first(others, fit):
    with threadpoolctl.threadpool_limits(2, "blas"):
        with fit():
            others[0].enter(fit)
        others[0].leave()
        assert blas_threads() == {2}
    assert blas_threads() == {3}


@fits
@pytest.mark.parametrize("limit", [1, 2])
def test_a_users_limit_that_ends_during_a_fit_is_not_brought_back(others, fit, limit):
    others[0].enter(threadpoolctl.threadpool_limits, limit, "blas")
    with fit():
        assert max(blas_threads()) <= limit
        others[0].leave()
    assert blas_threads() == {3}


@fits
def test_a_users_limit_takes_effect_during_a_fit_and_after_it(others, fit):
    with fit():
        others[0].enter(threadpoolctl.threadpool_limits, 2, "blas")
        assert blas_threads() == {2}
        others[0].leave()
    assert blas_threads() == {3}
    others[0].enter(threadpoolctl.threadpool_limits, 2, "blas")
    assert blas_threads() == {2}


@fits
def test_the_end_of_a_fit_does_not_undo_a_users_limit(others, fit):
    with fit():
        others[0].enter(threadpoolctl.threadpool_limits, 2, "blas")
    assert blas_threads() == {2}


@pytest.mark.skipif(sys.platform != "win32", reason="needs Microsoft's OpenMP")
def test_a_limit_on_openmp_that_all_threads_share_is_restored_by_the_last(others):
    pytest.importorskip("sklearn.cluster")  # which loads OpenMP
    openmp = threadpoolctl.ThreadpoolController().select(prefix="vcomp")
    with openmp.limit(limits=3):
        for thread in others:
            thread.enter(machine.one_openmp_thread)
        for thread in others:
            assert {each["num_threads"] for each in openmp.info()} == {1}
            thread.leave()
        assert {each["num_threads"] for each in openmp.info()} == {3}


@pytest.mark.skipif(sys.platform == "win32", reason="Microsoft's OpenMP has one limit for all")
def test_a_limit_that_each_thread_has_for_itself_is_restored_on_each(others):
    pytest.importorskip("sklearn.cluster")  # which loads OpenMP
    openmp = threadpoolctl.ThreadpoolController().select(user_api="openmp")

    def counts():
        return [each.call(lambda: {one["num_threads"] for one in openmp.info()}) for each in others]

    for count, thread in enumerate(others, 2):
        thread.call(lambda count=count: openmp.limit(limits=count))
        thread.enter(machine.one_openmp_thread)
    assert counts() == [{1}, {1}, {1}]
    others[0].leave()
    others[2].leave()
    assert counts() == [{2}, {1}, {4}]


def fork_beside(monkeypatch, work, owner, name, check):
    """Forks while another thread, doing ``work``, is held up in ``owner.name``."""
    arrived, forked, original = threading.Event(), threading.Event(), getattr(owner, name)

    def held_up(*arguments, **options):
        if not arrived.is_set():
            arrived.set()
            forked.wait(0.3)  # a fork may wait for this thread in turn
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, held_up)
    thread = threading.Thread(target=work, args=(forked,))
    thread.start()
    try:
        assert arrived.wait(60)
        in_a_child(check)
    finally:
        forked.set()
        thread.join()


@needs_linux
def test_a_child_inherits_neither_the_blas_lock_nor_another_threads_limit(monkeypatch):
    def work(forked):
        with machine.one_blas_thread():
            forked.wait()

    def check():
        assert blas_threads() == {2}
        with machine.one_blas_thread():
            assert blas_threads() == {1}
        assert blas_threads() == {2}

    with threadpoolctl.threadpool_limits(2, "blas"):
        fork_beside(monkeypatch, work, machine, "_set_threads", check)


@needs_linux
def test_a_child_keeps_the_limit_of_the_thread_that_forked():
    def check():
        assert blas_threads() == {1}

    with threadpoolctl.threadpool_limits(2, "blas"), machine.one_blas_thread():
        in_a_child(check)


@needs_linux
def test_a_child_inherits_neither_the_profilers_lock_nor_another_threads_call(monkeypatch):
    class Slow(ps.Gaussian):
        def _rows(self):
            self.forked.wait()
            return super()._rows()

    def work(forked):
        q = Slow([[0.0]], 1)
        q.forked = forked
        ps.psicomputations(ps.RBF(), [[0.0]], q)

    def check():
        ps.psicomputations(ps.RBF(), [[0.0]], ps.Gaussian([[0.0]], 1))
        assert not tracemalloc.is_tracing()

    with ps.profile():
        fork_beside(monkeypatch, work, tracemalloc, "reset_peak", check)
