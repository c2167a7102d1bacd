"""A job with a poisoned stretch of data, and the same job with its state put back by hand."""

import copy

import torch

import stepmeter as sm
from stepmeter.records.rollback import RollbackRequest
from support.resuming import job
from support.toy import Toy, sentences
from support.trainers import world_size

STEPS = 52
BATCH = 4
BURST, DAMAGE = (17, 18), (31, 32, 33)
ROLLBACK, TARGET = 39, 24
"""The loss is high from step 32 on. Step 37 is its sixth spike, and reaches any host by step 39."""


class Poisonable(Toy):
    """A `burst` sample has a huge loss. A `damage` sample looks normal, and spoils a buffer."""

    def __init__(self):
        super().__init__(keeps_truth=False)
        self.register_buffer("gain", torch.ones(()))

    def forward(self, input_ids, attention_mask, labels, burst, damage):
        loss = super().forward(input_ids, attention_mask, labels)["loss"]
        loss = loss * (self.gain * (1 + burst.max()))
        if self.training:
            self.gain += damage.max()
        return {"loss": loss}


class Sees(sm.Callback):
    """Notes `look(run)` as each step begins, by the number of steps that are complete."""

    def __init__(self, look):
        self.look, self.seen = look, {}

    def on_step_begin(self, run):
        self.seen[run.step] = self.look(run)


def poisoned_data(steps=STEPS, burst=BURST, damage=DAMAGE, amount=100.0):
    """Every step has the same samples, so that the loss falls steadily."""
    samples = sentences(BATCH * world_size(), real=8)
    return [
        sample | {"burst": 100.0 * (step in burst), "damage": amount if step in damage else 0.0}
        for step in range(1, steps + 1)
        for sample in samples
    ]


def poisoned_job(kind, directory, *callbacks, **settings):
    usual = {"model": Poisonable(), "data": poisoned_data(), "epochs": 1, "shuffle": False}
    usual["optimizer"] = lambda model: torch.optim.AdamW(model.parameters(), 0.01)
    usual["scheduler"] = lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    if kind == "lightning" and world_size() > 1:
        # The sampler that Lightning would add shuffles.
        usual["data"] = usual["data"][torch.distributed.get_rank() :: world_size()]
        usual["trainer_options"] = {"use_distributed_sampler": False}
    return job(kind, directory, *callbacks, **usual | settings)


def guard(**options):
    return sm.SpikeGuard("rollback", **{"max_skips": 6, "rollback_margin_steps": 4, **options})


def guarded(kind, directory, *callbacks, saving=None, guarding=None, **settings):
    """The command that a user runs first, and again after every kill."""
    saving = sm.Checkpoint(**{"every_steps": 8, "keep_last": 1, **(saving or {})})
    resume = sm.latest_checkpoint(directory / "run", mirror=settings.pop("mirror", None))
    callbacks = (guard(**guarding or {}), saving, *callbacks)
    return poisoned_job(kind, directory, *callbacks, resume=resume, **settings).run()


def by_hand(kind, directory, returns=None, **settings):
    """Without stepmeter. After each step in `returns`, the state is that of the step it names."""
    returns = returns or {BURST[-1]: BURST[0] - 1, ROLLBACK: TARGET}
    run = poisoned_job(kind, directory, monitored=False, **settings)
    make, optimizers, states = run.optimizer, [], []
    run.optimizer = lambda model: optimizers.append(make(model)) or optimizers[0]

    def before_step(model, inputs):
        if model is not run.model:
            return
        if (step := len(states)) in returns:
            weights, state = copy.deepcopy(states[returns[step]])
            for group, now in zip(state["param_groups"], optimizers[0].param_groups, strict=True):
                group["lr"] = now["lr"]
            model.load_state_dict(weights)
            optimizers[0].load_state_dict(state)
        states.append(copy.deepcopy((model.state_dict(), optimizers[0].state_dict())))

    # A global hook runs before the one in which FSDP2 gathers the weights.
    with torch.nn.modules.module.register_module_forward_pre_hook(before_step):
        return run.run()


def rollbacks_of(run):
    return [(each["step"], each["to_step"]) for each in run.summary["rollbacks"]]


class RollsBack(sm.Callback):
    """Asks for one rollback, whatever the loss."""

    def __init__(self, step, to_step):
        self.request = RollbackRequest(to_step, to_step, step)

    def on_train_begin(self, run):
        run.request_rollback(self.request)

    def on_event(self, event):
        if event["kind"] == "rollback":
            self.run.request_rollback(None)
