"""What surrounds a plan: dumps, other solvers, determinism and the audit."""

import dataclasses
import os
import subprocess
import sys
from unittest import mock

import pulp
import pytest

import autoshard
from autoshard import pipeline
from autoshard.ir import mlir
from tests.harness import assert_collectives_as_planned, eager_mesh, mlp_inputs, sgd_step, struct


def test_dump_dir_gets_a_valid_module_after_each_step(tmp_path):
    folder = tmp_path / "new"
    autoshard.parallelize(sgd_step, eager_mesh(2, 4), dump_dir=folder).lower(*mlp_inputs(make=struct))
    files = sorted(folder.iterdir())
    steps = [file.name.split(".")[-2] for file in files]
    assert steps[0] == "traced"
    assert steps[-3:] == ["before_sharding", "per_device", "before_partitioning"]
    assert set(steps[1:-3]) <= {step.__name__ for step in pipeline.PREPARE + pipeline.CLEAN_UP}
    assert "fold_transposes_into_dots" in steps
    assert all(mlir.parse(file.read_text()) for file in files)


def test_a_pulp_solver_finds_as_good_a_plan():
    args, mesh, solver = mlp_inputs(make=struct), eager_mesh(2, 4), pulp.HiGHS(msg=False)
    with mock.patch.object(pulp.LpProblem, "solve", autospec=True, side_effect=pulp.LpProblem.solve) as solve:
        plan = autoshard.parallelize(sgd_step, mesh, solver=solver).plan(*args)
    assert solve.called
    assert plan.step_time == pytest.approx(autoshard.parallelize(sgd_step, mesh).plan(*args).step_time, rel=1e-3)


def test_another_process_makes_the_same_plan():
    script = """
import autoshard
from tests.harness import *
print(autoshard.parallelize(sgd_step, eager_mesh(2, 8)).plan(*mlp_inputs(64, 64, 4, struct)).decision)
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "1"}, text=True
    )
    plan = autoshard.parallelize(sgd_step, eager_mesh(2, 8)).plan(*mlp_inputs(64, 64, 4, struct))
    assert printed == f"{plan.decision}\n"


@pytest.mark.parametrize("shape", [(8,), (2, 3), (2, 2, 2)])
def test_the_audit_finds_the_planned_collectives(shape, capfd):
    step, args = autoshard.parallelize(sgd_step, eager_mesh(*shape)), mlp_inputs(48, 24, make=struct)
    audit = assert_collectives_as_planned(step, *args)
    assert audit.compiled.bytes_sent == pytest.approx(step.plan(*args).bytes_sent)
    assert audit.compiled.bytes_sent > 0
    assert all(word in repr(audit) for word in ("predicted", "compiled", *audit.compiled.counts))
    assert "involuntary" not in capfd.readouterr().err.lower()
    more = dataclasses.replace(audit.compiled, elements_sent=1.02 * audit.predicted.elements_sent)
    assert not dataclasses.replace(audit, compiled=more).agrees
    assert not dataclasses.replace(audit, compiled=type(audit.compiled)({}, 0, 0, 0, 0)).agrees
