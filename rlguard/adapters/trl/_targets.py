"""Names the places where TRL's trainers live."""

from rlguard.patch.targets import Target


def stable(name: str, method: str, since: str = "0.19", through: str | None = None) -> Target:
    return Target(f"trl.trainer.{name.lower()}_trainer:{name}Trainer.{method}", since, through)


def group_trainers(method: str, since: str | None = None, through: str | None = None) -> tuple[Target, Target]:
    """Before 0.22, RLOOTrainer was another algorithm's code under the same name."""
    return stable("GRPO", method, since or "0.19", through), stable("RLOO", method, since or "0.22", through)


def moved(module: str, name: str, method: str) -> tuple[Target, Target]:
    """Return both places of a trainer that went to trl.experimental in 0.26."""
    attribute = f"{module}_trainer:{name}Trainer.{method}"
    return Target(f"trl.trainer.{attribute}", "0.23", through="0.23.1"), Target(
        f"trl.experimental.{module}.{attribute}", "0.26"
    )


def constructors(*names: str) -> list[Target]:
    """A hook on them must read a parameter, as some releases keep a bare subclass at a trainer's other place."""
    places = {name: [stable(name, "__init__")] for name in ("SFT", "DPO", "Reward", "GRPO")}
    places["RLOO"] = [stable("RLOO", "__init__", since="0.22")]
    places["KTO"] = [
        stable("KTO", "__init__", "1.10"),
        Target("trl.experimental.kto.kto_trainer:KTOTrainer.__init__", "0.26", through="1.0.0"),
    ]
    for module, name in (("cpo", "CPO"), ("orpo", "ORPO"), ("online_dpo", "OnlineDPO")):
        places[name] = list(moved(module, name, "__init__"))
    return [target for name in names or places for target in places[name]]


def in_transformers(path: str) -> Target:
    return Target(f"transformers.{path}", "4.51", framework="trl")


ONLINE_DPO_REWARDS = moved("online_dpo", "OnlineDPO", "_calculate_rewards_from_functions")
SDPO_REWARDS = Target("trl.experimental.sdpo.sdpo_trainer:SDPOTrainer._calculate_rewards", "1.0")
ASYNC_REWARDS = Target("trl.trainer.async_grpo_trainer:AsyncRolloutLoop._calculate_rewards", "1.20")
MAP = Target("datasets.arrow_dataset:Dataset.map", framework="trl")
COLLATOR = in_transformers("data.data_collator:DataCollatorMixin.__call__")
