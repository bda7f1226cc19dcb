"""The model card of a policy on the Hugging Face Hub."""

import json
import re
import shlex

from impala import __version__
from impala.checkpoints.format import Checkpoint
from impala.checkpoints.hub import VIDEO_FILE, Model
from impala.config.layers import to_toml
from impala.config.schema import opponent_kind
from impala.config.units import format_count, format_score
from impala.envs.multitask import task_names
from impala.policy.load import needs_task
from impala.policy.public import withheld_arguments
from impala.stats import Evaluation

_TASK = "reinforcement-learning"


def model_card(model: Model, checkpoint: Checkpoint, result: Evaluation, greedy: bool, has_video: bool) -> str:
    """Return the card as Markdown. `checkpoint` must be a public one, and `result` what it scored."""
    from huggingface_hub import EvalResult, ModelCardData

    config = checkpoint.config
    by_env = result.tasks or {task_names(config.env)[0]: result}
    metadata = ModelCardData(
        model_name=model.repository.partition("/")[2],
        library_name="impala-rl",
        pipeline_tag=_TASK,
        tags=[_TASK, "deep-reinforcement-learning"],
        eval_results=[EvalResult(_TASK, env, env, "mean_reward", round(own.mean, 4)) for env, own in by_env.items()],
    )

    lines = ["---", metadata.to_yaml(), "---", "", f"# {_code(config.algo)} on {_code(config.env)}", ""]
    lines += [
        f"Trained for {format_count(checkpoint.progress.frames)} frames, and uploaded by impala-rl {__version__}."
    ]
    if has_video:
        lines += ["", f"[Watch it play]({VIDEO_FILE})."]
    lines += ["", "## Score", "", *_score_table(by_env, greedy)]
    if result.wins is not None:
        rival = _code(config.opponent) if opponent_kind(config.opponent) == "function" else "random play"
        lines += ["", f"Against {rival}, they won {result.wins}, drew {result.draws} and lost {result.losses}."]
    if result.success_rate is not None:
        lines += ["", f"Their success rate was {result.success_rate:.0%}."]
    task = task_names(config.env)[0] if needs_task(checkpoint) else None
    lines += ["", "## Use", "", *_usage(model, withheld_arguments(config), task)]
    lines += ["", "## Settings", "", _block("toml", to_toml(config))]
    return "\n".join(lines) + "\n"


def _score_table(by_env: dict[str, Evaluation], greedy: bool) -> list[str]:
    lines = ["| Env | Mean score | Standard error | Episodes | Cut short |", "|---|---|---|---|---|"]
    for env, own in by_env.items():
        name = _code(env).replace("|", r"\|")
        mean = format_score(own.mean, 5)
        stderr = format_score(own.stderr, 3)
        lines.append(f"| {name} | {mean} | {stderr} | {len(own.scores)} | {own.capped} |")
    actions = "the best action" if greedy else "actions drawn from the policy"
    return [*lines, "", f"These very weights played the episodes, with {actions}. They are from one training run."]


def _usage(model: Model, withheld: list[str], task: str | None) -> list[str]:
    option = f" --env {shlex.quote(task)}" if task else ""
    argument = f", env={json.dumps(task)}" if task else ""
    commands = f"impala eval {model}\nimpala export {model}{option} --onnx policy.onnx\n"
    program = f'import impala\n\npolicy = impala.load_policy("{model}"{argument})\n'
    lines = [_block("sh", commands), "", _block("python", program)]
    if withheld:
        names = ", ".join(map(_code, withheld))
        lines += ["", f"Secrets, paths and addresses are not published. Give your own for {names}, with `--env-arg`."]
    return lines


def _code(text: str) -> str:
    """Quote a user's text, so that none of it is read as Markdown or HTML."""
    quote = "`" * (_longest_backticks(text) + 1)
    words = " ".join(text.split())
    return f"{quote} {words} {quote}" if "`" in text else f"`{words}`"


def _block(language: str, text: str) -> str:
    fence = "`" * max(3, _longest_backticks(text) + 1)
    return f"{fence}{language}\n{text}{fence}"


def _longest_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
