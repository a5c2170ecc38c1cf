"""Real processes on loopback. Starting them is the slow part, so each job runs several scenarios and reports on all."""

import contextlib
import faulthandler
import json
import os
import pathlib
import socket
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest

import autoshard
from autoshard import ilp
from autoshard.planner import Planner
from tests.harness import eager_mesh, mlp_inputs, random_plans, sgd_step
from tests.stages.models import cuts_for, gpt, mlp, training


def launch(folder, processes, devices, *scenarios):
    """For each scenario, what each process returned."""
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(processes + 1)]
        addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]
    job = json.dumps({"addresses": addresses, "devices": devices, "folder": str(folder), "scenarios": scenarios})
    command, root = [sys.executable, "-m", "tests.test_hosts", job], pathlib.Path(__file__).parents[1]
    workers = [subprocess.Popen([*command, str(rank)], cwd=root) for rank in range(processes)]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0] * processes
    finally:
        for worker in workers:
            worker.kill()
    return dict(zip(scenarios, zip(*(json.loads((folder / f"{n}.json").read_text()) for n in range(processes)))))


def work(rank, addresses, devices, folder, scenarios):
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_cross_host_transfer_socket_address", addresses[1 + rank])
    jax.config.update("jax_cross_host_transport_addresses", "127.0.0.1:0")
    jax.distributed.initialize(addresses[0], len(addresses) - 1, rank, coordinator_bind_address=addresses[0])
    faulthandler.dump_traceback_later(290)  # says where it hangs, before it is killed
    try:
        reports = [globals()[name](rank, pathlib.Path(folder)) for name in scenarios]
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)  # an orderly exit would wait for the other processes
    (pathlib.Path(folder) / f"{rank}.json").write_text(json.dumps(reports))


def grid(**figures):
    return eager_mesh(jax.process_count(), jax.local_device_count(), **figures)


def trains_as_one_device(step, fn, state, batch, born_sharded=False):
    expected, alone = state, jax.jit(fn)
    state = step.plan(state, batch).init(lambda x: x, state) if born_sharded else state
    for _ in range(3):
        (state, got), (expected, want) = step(state, batch), alone(expected, batch)
        for array, whole in zip(jax.tree.leaves((state, got)), jax.tree.leaves((expected, want))):
            for shard in array.addressable_shards:
                np.testing.assert_allclose(shard.data, np.asarray(whole)[shard.index], rtol=1e-4, atol=1e-4)
    return float(got)


def default_mesh(rank, folder):
    step = autoshard.parallelize(sgd_step)
    rows = [[device.process_index for device in row] for row in step.mesh.jax_mesh.devices]
    return rows, trains_as_one_device(step, sgd_step, *mlp_inputs())


def solvers_that_disagree(rank, folder):
    """As they may under a time limit. Only the last process has a cache, and it plans alone first."""
    options = {"cache_dir": folder / "plans"} if rank == jax.process_count() - 1 else {}
    step = autoshard.parallelize(sgd_step, grid(), donate_argnums=0, time_limit=60, **options)
    solve = mock.patch.object(Planner, "solve", autospec=True, side_effect=Planner.solve)
    with random_plans(seed=rank), solve as solves:
        if options:
            step.plan(*mlp_inputs())
        trains_as_one_device(step, sgd_step, *mlp_inputs())
        if rank == 0:
            step.release()
        trains_as_one_device(step, sgd_step, *mlp_inputs())
        return solves.call_count, step.plan(*mlp_inputs()).decision.choice


def global_arrays(rank, folder):
    """Each round races a stage's last send against the next program, for the few threads of the CPU's runtime."""
    params, batch = mlp_inputs()
    other = jax.make_mesh((jax.device_count(),), ("all",))
    spread = jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, jax.NamedSharding(other, jax.P("all")), x.__getitem__), batch
    )
    steps = [autoshard.parallelize(sgd_step, grid(), stages=stages) for stages in (2, 1)]
    losses = np.array([np.array([step(params, spread)[1] for step in steps]) for _ in range(40)])
    return np.isclose(losses, sgd_step(params, batch)[1]).all(0).tolist()


def errors(rank, folder):
    def message(step):
        with pytest.raises(Exception) as caught:
            step(*mlp_inputs())
        return f"{caught.typename}: {caught.value}"

    step = autoshard.parallelize(sgd_step, grid(flops=3e8))
    with mock.patch.object(ilp, "solve", side_effect=RuntimeError("the solver broke")):
        found = [message(step)]
    trains_as_one_device(step, sgd_step, *mlp_inputs())
    found.append(message(autoshard.parallelize(sgd_step, grid(), memory_limit=100 if rank else None)))
    found.append(message(autoshard.parallelize(sgd_step, grid(bandwidth=1e10 if rank else 1))))
    return found


def in_stages(rank, folder):
    cases = [
        (mlp, 2, {"cuts": cuts_for(2)}),
        (mlp, 4, {}),
        (gpt, 2, {}),
        (gpt, 4, {"cuts": cuts_for(4)}),
        (mlp, 2, {"stacked": True}),
    ]
    losses = []
    for model, stages, options in cases:
        fn, state, batch = training(*model(**options))
        step = autoshard.parallelize(fn, eager_mesh(4), donate_argnums=0, stages=stages)
        losses.append(trains_as_one_device(step, fn, state, batch, born_sharded=model is mlp))
    return losses


def off_the_stages_and_back(rank, folder):
    """As for a checkpoint: each weight lies in one process, and an unstaged step spreads it over the whole mesh."""
    params, batch = mlp_inputs()
    staged = autoshard.parallelize(sgd_step, grid(), stages=2)
    trained, _ = staged(params, batch)
    spread = autoshard.parallelize(lambda state: state, grid())(trained)
    losses = [staged(state, batch)[1] for state in (trained, spread)]
    expected = sgd_step(sgd_step(params, batch)[0], batch)[1]
    return [len(w.sharding.device_set) for w in (*trained, *spread)], [bool(np.isclose(x, expected)) for x in losses]


def in_stages_of_two_processes(rank, folder):
    fn, state, batch = training(*mlp())
    return trains_as_one_device(autoshard.parallelize(fn, eager_mesh(4), stages=2), fn, state, batch)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    scenarios = (
        "default_mesh",
        "solvers_that_disagree",
        "global_arrays",
        "errors",
        "in_stages",
        "off_the_stages_and_back",
    )
    return launch(tmp_path_factory.mktemp("job"), 2, 2, *scenarios)


def test_the_default_mesh_puts_processes_on_the_slow_axis(two):
    first, second = two["default_mesh"]
    assert first == second and first[0] == [[0, 0], [1, 1]]


def test_one_process_solves_and_all_run_its_plan(two):
    solved, choices = zip(*two["solvers_that_disagree"])
    assert sum(solved) == 1 and choices[0] == choices[1]


def test_arrays_that_span_processes_are_accepted(two):
    assert two["global_arrays"] == ([True, True],) * 2


def test_an_error_in_one_process_reaches_all(two):
    for broken, too_tight, different in two["errors"]:
        assert "the solver broke" in broken
        assert too_tight.startswith("MemoryLimitError") and "fits in 100 B" in too_tight
        assert "have different plans" in different


def test_stages_train_across_two_processes(two):
    first, second = two["in_stages"]
    assert first == second and len(first) == 5


def test_arrays_move_between_stages_and_the_whole_mesh(two):
    assert two["off_the_stages_and_back"] == ([[2, 2, 4, 4], [True, True]],) * 2


def test_four_processes(tmp_path):
    reports = launch(tmp_path, 4, 1, "solvers_that_disagree", "in_stages_of_two_processes")
    solved, choices = zip(*reports["solvers_that_disagree"])
    assert sum(solved) == 1 and choices.count(choices[0]) == 4
    assert len(set(reports["in_stages_of_two_processes"])) == 1


if __name__ == "__main__":
    work(int(sys.argv[2]), **json.loads(sys.argv[1]))
