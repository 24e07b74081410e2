"""What a step needs of an engine. A need that is not met skips the step, with the reason."""

from glowplug_agent.warmup.engine import Engine
from glowplug_agent.warmup.messages import NO_TEMPLATE
from glowplug_agent.warmup.outcome import lacks_template


class NotApplicableError(Exception):
    """The step does not fit this engine, for the reason given."""


def need(holds: object, reason: str) -> None:
    """Skips the step that is being built, for `reason`, unless `holds` is true."""
    if not holds:
        raise NotApplicableError(reason)


def need_generation(engine: Engine, *, text: bool = False, sampler: bool = True) -> None:
    need("generate" in engine.tasks, "The model does not generate text.")
    need(engine.tokenizer or not text, "The engine has no tokenizer.")
    need(not (sampler and engine.dialect.encoder_only), "The engine only encodes.")


def need_a_route(engine: Engine, *, text: bool = False) -> None:
    need_generation(engine, text=text)
    need(engine.dialect.completions or engine.dialect.chat, "Neither completions nor chats are accepted.")


def need_chat(engine: Engine) -> None:
    refusal = engine.dialect.chat_refusal
    need(engine.dialect.chat, NO_TEMPLATE if refusal and lacks_template(refusal) else "No chat is accepted.")
