"""`rlguard.Run` around hand-written loops, on real torch."""

import functools
import json
import math
import pickle
import re
import sys

import pytest
import torch
from torch.optim.optimizer import _global_optimizer_pre_hooks

import rlguard
from integrations import proof
from integrations.trl import rig
from integrations.trl.own_loop import network, train


class Subclass(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class Mending(torch.optim.SGD):
    def step(self, closure=None):
        for each in self.param_groups[0]["params"]:
            each.grad.nan_to_num_()
        return super().step(closure)


LOOPS = {
    "AdamW": {},
    "SGD with momentum": {"optimizer": torch.optim.SGD, "momentum": 0.9},
    "fused": {"fused": True},
    "a scaler": {"scaler": 1024.0},
    "a scaler, fused": {"scaler": 1024.0, "fused": True},
}


@pytest.fixture
def seen():
    steps = []
    rlguard.rule("acme/spy", on=rlguard.Step)(lambda step: steps.append((step.number, step.gradient_norm)))
    return steps


@pytest.mark.parametrize("loop", [*LOOPS.values(), {"optimizer": Subclass}], ids=[*LOOPS, "a subclass"])
def test_a_healthy_loop_keeps_its_bits_and_gives_each_step_once(loop, seen):
    torch.optim.SGD(network().parameters())  # from now on torch calls the hooks in a subclass's parent too
    bare, run = train(**loop), proof.guarded(functools.partial(train, **loop))
    assert run.result.equal(bare) and run.findings == run.printed == []
    model = network()
    model(torch.ones(3, 4)).square().mean().backward()
    assert [number for number, _ in seen] == list(range(1, 13))
    assert seen[0][1] == pytest.approx(float(torch.nn.utils.get_total_norm([each.grad for each in model.parameters()])))


def test_the_verdict_is_earned():
    assert (
        "guarded and clean" in (summary := proof.summary(train)) and "0 of 12 steps skipped; weights moved" in summary
    )
    assert "no rule has seen an optimizer step (not watched: steps)" in proof.summary(lambda: train(steps=0))


@pytest.mark.parametrize("loop", list(LOOPS)[:3])
def test_a_nan_step_is_left_out(loop):
    shown = proof.prove(lambda: train(bad=[5], **LOOPS[loop]), "non-finite-step", "fix", "optimizer step 5")
    assert shown.bare.isnan().all() and shown.result.equal(train(left_out=[5], **LOOPS[loop]))


def test_five_in_a_row_stop_the_loop_and_leave_no_hook():
    proof.prove(lambda: train(bad=range(3, 9)), "non-finite-step", "raise", "5 steps in a row")
    assert not _global_optimizer_pre_hooks


@pytest.mark.parametrize("loop", list(LOOPS)[3:])
def test_a_scalers_own_skips_are_counted_and_only_an_endless_row_of_them_stops(loop):
    action = functools.partial(train, bad=[2, 3], **LOOPS[loop])
    run = proof.guarded(action)
    assert run.result.equal(action()) and run.printed == []
    assert "2 of 12 steps skipped, 2 by the loss scaler" in proof.summary(action)
    proof.prove(lambda: train(bad=range(99), steps=55, **LOOPS[loop]), "non-finite-step", "raise", "50 steps in a row")


def test_an_optimizer_of_the_users_has_the_last_word():
    shown = proof.prove(lambda: train(Mending, bad=[5]), "non-finite-step", "warn", "your own optimizer")
    assert shown.result.isfinite().all()


def test_a_rate_of_0():
    proof.prove(lambda: train(lr=0.0), "frozen-weights", "warn", "the learning rate is 0")


def with_a_closure(factor):
    model = network()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)

    def closure():
        optimizer.zero_grad()
        loss = model(torch.ones(3, 4)).square().mean() * factor
        loss.backward()
        return loss

    with rlguard.Run(model, optimizer):
        for _ in range(3):
            optimizer.step(closure)
    return model[0].weight


def test_a_step_with_a_closure_is_judged_afterwards():
    run = proof.guarded(lambda: with_a_closure(1.0))
    assert run.result.equal(with_a_closure(1.0)) and run.printed == []
    proof.prove(lambda: with_a_closure(math.nan), "non-finite-step", "raise")


def test_the_users_objects_are_left_as_they_are_and_other_optimizers_alone():
    rlguard.install()
    model, other = network(), network()
    optimizer, unwatched = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, other))
    before = set(vars(optimizer)), set(vars(model))
    with rlguard.Run(model, optimizer):
        for each, own in ((model, optimizer), (other, unwatched)):
            (each(torch.ones(4)).sum() * math.nan).backward()
            own.step()
        assert (set(vars(optimizer)), set(vars(model))) == before and pickle.dumps(optimizer)
    assert model[0].weight.isfinite().all() and model[0].weight.grad.isnan().all() and other[0].weight.isnan().all()


def test_under_accelerate(seen):
    from accelerate import Accelerator

    rlguard.install()
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), network()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    with rlguard.Run(model, optimizer):
        for batch in range(6):
            with accelerator.accumulate(model):
                accelerator.backward(model(torch.ones(4)).sum() * (math.nan if batch == 2 else 1.0))
                optimizer.step()
                optimizer.zero_grad()
    assert [math.isfinite(norm) for _, norm in seen] == [True, False, True] and model[0].weight.isfinite().all()


def test_tensors_are_read_and_the_tokenizer_is_asked():
    rlguard.install("warn")
    model, tokenizer = rig.load(), proof.tokenizer()
    with rlguard.Run(model, tokenizer=tokenizer) as run:
        run.emit(rlguard.Tokens(ids=torch.tensor([[tokenizer.bos_token_id] * 2 + [len(tokenizer) + 5]])))
        run.emit(rlguard.Rollouts(rewards=torch.tensor([[1.0], [math.inf]]), groups=list(torch.zeros(2))))
    assert [each.rule for each in rlguard.findings()] == ["unknown-token", "doubled-bos", "non-finite-reward"]


@pytest.mark.processes
def test_on_two_ranks(tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    done = proof.python(*launch, f"--master-port={proof.free_port()}", "-m", "integrations.trl.own_loop", tmp_path)
    assert done.returncode == 0, done.stderr
    expected = dict.fromkeys(("ddp", "fsdp", "quiet", "skipped", "sharded run stopped"), True)
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)] == [expected] * 2
    assert done.stderr.count("skipped the step") == 1


@pytest.mark.processes
def test_the_walk_through_gives_what_it_shows(tmp_path):
    page = (proof.ROOT / "docs" / "first-run.md").read_text()
    (tmp_path / "train.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    done = proof.python("-m", "rlguard", "run", "--", sys.executable, tmp_path / "train.py")
    shown = [line for block in re.findall(r"```text\n(.*?)```", page, re.S)[1:3] for line in block.splitlines()]
    shown = [line for line in shown if "peak memory" not in line]
    assert len(shown) > 8 and set(shown) <= set((done.stdout + done.stderr).splitlines()), done.stderr
