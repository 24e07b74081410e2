"""Chooses the warm-up steps that fit an engine, and their requests. It does no I/O.

To add a step, name it in `api.config.Step`, write a function here that takes the `Engine` and returns a
`PlannedStep`, and list that in `_BUILDERS`, whose order is the order of the run. In the function, call
`need` for each thing that the engine must have: if one is missing, the step is reported as skipped with that
reason. Then run `make generate`, since the CRD lists the steps.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from glowplug_agent.api.config import Step
from glowplug_agent.engine import requests
from glowplug_agent.engine.http import Request
from glowplug_agent.engine.requests import GREEDY, PENALTIES, STREAM, TEXT, TOP_P, chat, completion
from glowplug_agent.warmup import media_steps, prefills, sampler, user_plan
from glowplug_agent.warmup.actions import Action, Batch, PlannedStep
from glowplug_agent.warmup.capacity import largest_batch, longest_step, prompts_admitted
from glowplug_agent.warmup.engine import BYTES_PER_LOGIT, Engine
from glowplug_agent.warmup.messages import MEMORY_REMEDY, size
from glowplug_agent.warmup.needs import NotApplicableError, need, need_a_route, need_chat, need_generation

USER_STEP = "requests"
SKIPPED_BY_USER = "`warmup.skip` names it."
# vLLM computes prompt logprobs for this many tokens at a time.
PROMPT_LOGPROBS_CHUNK = 1024


def plan(engine: Engine, skip: Collection[Step], own: Sequence[Request]) -> list[PlannedStep]:
    """Returns the steps that send requests, with the user's `own` just before the full batch.

    Small requests come first, so that vLLM makes its lasting buffers before a large block is cached.
    """
    steps = []
    for name, build in _BUILDERS.items():
        try:
            need(name not in skip, SKIPPED_BY_USER)
            step = build(engine, skip) if name in _LADDERS else build(engine)
            if step.spot_checks:
                step = replace(step, spot_checks=[_fit(engine, action) for action in step.spot_checks])
            steps.append(replace(step, actions=[_fit(engine, action) for action in step.actions] or ()))
        except NotApplicableError as reason:
            steps.append(PlannedStep(name, note=str(reason)))
    steps.insert(-1, _user_requests(engine, own))
    return steps


def repeats(engine: Engine, skip: Collection[Step], own: Sequence[Request]) -> list[PlannedStep]:
    """Returns the steps of a verifying pass: no sweep, and no request that would change the server again."""
    gone = [name for name, path in user_plan.adapters_after(own).items() if path is None]
    own = [each for each in own if user_plan.is_repeatable(each) and each.body.get("model") not in gone]
    own = user_plan.unchecked(own)
    return [step for step in plan(engine, skip, own) if step.actions and not step.sweep]


def smallest(engine: Engine, model: str) -> Request | None:
    """The smallest built-in request that this engine accepts for `model`, if there is one."""
    if media_steps.only_transcribes(engine):
        return requests.smallest_transcription(model)
    if "generate" not in engine.tasks:
        return requests.pooled(engine.tasks, model, TEXT if engine.tokenizer else [[0]])
    if engine.dialect.completions or engine.dialect.chat:
        return engine.dialect.fit_request(requests.SMALLEST["generate"](model))
    return None


def _fit(engine: Engine, action: Action) -> Action:
    return engine.dialect.fit(action, tokenizer=engine.tokenizer)


def _long_prompts(engine: Engine) -> list[list[int]]:
    """Prompts that together fill one step, and spill into a second so that a prefill is chunked."""
    total = longest_step(engine) + 1
    length = max(1, min(total, engine.max_model_len - 2))
    count = min(-(-total // length), largest_batch(engine), prompts_admitted(engine, length))
    count = min(count, engine.sequences_per_request)
    # They differ, or all but the first would be found in the prefix cache.
    return [requests.tokens(length, engine.limits.vocab_size, offset) for offset in range(count)]


def _completions(engine: Engine) -> PlannedStep:
    need_generation(engine, sampler=False)
    if refusal := engine.dialect.completions_refusal:
        return PlannedStep(Step.COMPLETIONS, refusal=refusal)
    return PlannedStep(Step.COMPLETIONS, [completion(engine.model, engine.short_prompt)], frontend=True)


def _chat(engine: Engine) -> PlannedStep:
    need_generation(engine, text=True, sampler=False)
    if refusal := engine.dialect.chat_refusal:
        return PlannedStep(Step.CHAT, refusal=refusal)
    return PlannedStep(Step.CHAT, [chat(engine.model)], frontend=True)


def _both_apis(name: Step, for_completions: requests.Options, for_chat: requests.Options) -> "_Builder":
    """Makes the builder of a step that sends one completion and one chat request, with these options."""

    def build(engine: Engine) -> PlannedStep:
        # A grammar is built from the tokenizer's vocabulary.
        need_a_route(engine, text=name is Step.JSON_SCHEMA)
        actions = []
        if engine.dialect.completions:
            actions.append(completion(engine.model, engine.short_prompt, **for_completions))
        if engine.dialect.chat and engine.tokenizer:
            actions.append(chat(engine.model, **for_chat))
        return PlannedStep(name, actions, frontend=True)

    return build


def _logprobs(engine: Engine) -> PlannedStep:
    count = sampler.most_logprobs(engine, 5)
    return _both_apis(Step.LOGPROBS, {"logprobs": count}, {"logprobs": True, "top_logprobs": count})(engine)


def _other_api(name: Step, make: Callable[..., Request]) -> "_Builder":
    def build(engine: Engine) -> PlannedStep:
        need_generation(engine, text=True)
        # These routes use the chat template, but may be open where the chat route is closed.
        if (refusal := engine.dialect.chat_refusal) and not (refusal.is_closed_route or refusal.is_denial):
            need_chat(engine)
        actions = [make(engine.model), make(engine.model, stream=True)]
        return PlannedStep(name, actions, frontend=True, tolerant=True)

    return build


def _tool_calls(engine: Engine) -> PlannedStep:
    need_generation(engine, text=True)
    need(engine.tools, "vLLM was not started with --enable-auto-tool-choice.")
    need_chat(engine)
    choices: tuple[requests.Options, ...] = ({}, STREAM, requests.NAMED_TOOL | STREAM)
    actions = [chat(engine.model, **requests.TOOLS, **choice) for choice in choices]
    return PlannedStep(Step.TOOL_CALLS, actions, frontend=True, tolerant=True)


def _embeddings(engine: Engine) -> PlannedStep:
    need("embed" in engine.tasks, "The model does not make embeddings.")
    one, two = _inputs(engine)
    several = requests.embedding(engine.model, two, encoding_format="base64")
    return PlannedStep(Step.EMBEDDINGS, [requests.embedding(engine.model, one), several], frontend=True)


def _classification(engine: Engine) -> PlannedStep:
    need("classify" in engine.tasks, "The model does not classify.")
    actions = [requests.classification(engine.model, inputs) for inputs in _inputs(engine)]
    return PlannedStep(Step.CLASSIFICATION, actions, frontend=True)


def _inputs(engine: Engine) -> tuple[object, object]:
    """One input for a pooling model, and two."""
    ids = requests.tokens(2, engine.limits.vocab_size)
    return (TEXT, [TEXT, "Red."]) if engine.tokenizer else (ids, [ids, ids[:1]])


def _scoring(engine: Engine) -> PlannedStep:
    need(requests.SCORING_TASKS & set(engine.tasks), "The model does not score.")
    need(engine.tokenizer, "The engine has no tokenizer.")
    actions = [requests.score(engine.model), requests.rerank(engine.model)]
    return PlannedStep(Step.SCORING, actions, frontend=True)


def _sampler_kernels(engine: Engine) -> PlannedStep:
    need_a_route(engine)
    batches = sampler.kernel_batches(engine, largest_batch(engine))
    few = sampler.kernel_batches(engine, largest_batch(engine), every_size=False)
    return PlannedStep(Step.SAMPLER_KERNELS, batches, sweep=True, spot_checks=few)


def _logprob_token_ids(engine: Engine) -> PlannedStep:
    need_a_route(engine)
    need(engine.token_id_kernels, "The sampler is not known to compile kernels for `logprob_token_ids`.")
    batches = sampler.token_id_batches(engine)
    return PlannedStep(Step.LOGPROB_TOKEN_IDS, batches, sweep=True, spot_checks=sampler.ends_of(batches))


def _speculation(engine: Engine) -> PlannedStep:
    need_a_route(engine)
    need(engine.limits.speculative, "Speculative decoding is off.")
    return PlannedStep(Step.SPECULATION, sampler.draft_batches(engine, largest_batch(engine)))


def _lora(engine: Engine) -> PlannedStep:
    need(engine.adapters, "No LoRA adapter is loaded.")
    need(smallest(engine, engine.model), "No built-in request fits the model.")
    # vLLM keeps the adapters that it used last. A request for any other would evict one of them.
    fitting = engine.adapters[-max(1, engine.limits.resident_adapters) :]
    make = requests.SMALLEST["generate"] if "generate" in engine.tasks else partial(smallest, engine)
    left_out = len(engine.adapters) - len(fitting)
    note = f"{left_out} more adapters do not fit beside these. Raise --max-cpu-loras." if left_out else ""
    return PlannedStep(Step.LORA, [*filter(None, map(make, fitting))], note)


def _prompt_embeds(engine: Engine) -> PlannedStep:
    need_generation(engine)
    need(engine.prompt_embeds, "vLLM was not started with --enable-prompt-embeds.")
    need(engine.dialect.completions, "Completions are not accepted.")
    request = completion(engine.model, None, prompt_embeds=engine.prompt_embeds)
    return PlannedStep(Step.PROMPT_EMBEDS, [request], frontend=True, tolerant=True)


def _pooled(engine: Engine, inputs: list[list[int]]) -> Request:
    # A vector for each token of a full step would be an answer of hundreds of megabytes.
    request = requests.pooled(set(engine.tasks) - {"token_embed"}, engine.model, inputs)
    need(request, "No built-in request fits the model.")
    assert request
    return request


def _long_prompt(engine: Engine) -> PlannedStep:
    prompts = _long_prompts(engine)
    if "generate" not in engine.tasks:
        return PlannedStep(Step.LONG_PROMPT, [_pooled(engine, prompts)])
    need_a_route(engine)
    return PlannedStep(Step.LONG_PROMPT, [completion(engine.model, prompts)])


def _prompt_logprobs(engine: Engine) -> PlannedStep:
    need_a_route(engine)
    # Each prompt token has a row of logits, for which older vLLMs set no memory aside.
    length = 8
    if engine.room_bytes is not None:
        row = engine.limits.vocab_size * BYTES_PER_LOGIT
        length = min(engine.room_bytes // 2 // row, PROMPT_LOGPROBS_CHUNK + 1)
        need(length >= 2, f"Only {size(engine.room_bytes)} of GPU memory is free. {MEMORY_REMEDY}")
    prompt = requests.tokens(max(1, min(length, engine.max_model_len - 2)), engine.limits.vocab_size)
    counts = {0: prompt[:2], sampler.most_logprobs(engine, 1): prompt}
    actions = [completion(engine.model, p, max_tokens=1, prompt_logprobs=n) for n, p in counts.items()]
    return PlannedStep(Step.PROMPT_LOGPROBS, actions)


def _full_batch(engine: Engine) -> PlannedStep:
    """The largest batch with the costliest sampling options. Its peak memory sizes the arena."""
    count = largest_batch(engine)
    step = PlannedStep(Step.FULL_BATCH)
    if count == prompts_admitted(engine, 2) < engine.max_batch:
        warning = f"Only {count} of {engine.max_batch} sequences were sent. Raise `--max-num-queued-tokens`."
        step = replace(step, warning=warning)
    elif count < engine.max_batch:
        warning = (
            f"Only {count} of {engine.max_batch} sequences were sent: a full step needs "
            f"{size(engine.needed_bytes)} of GPU memory and {size(engine.room_bytes or 0)} is free. "
            + MEMORY_REMEDY
        )
        step = replace(step, warning=warning, short_of_memory=True)
    if media_steps.only_transcribes(engine):
        return replace(step, actions=[media_steps.speech_batch(engine, count)])
    if "generate" not in engine.tasks:
        inputs = [requests.tokens(2, engine.limits.vocab_size)] * count
        return replace(step, actions=[_pooled(engine, inputs)])

    need_a_route(engine)
    # The sampler runs an option over the whole batch if one row asks for it, so one row does.
    heaviest = sampler.top_k_option(engine) | TOP_P | PENALTIES
    # vLLM's own measure may leave out the 32-bit copy of the logits that logprobs take.
    copy = count * engine.limits.vocab_size * 4
    if engine.cpu or (engine.room_bytes or 0) >= engine.needed_bytes + copy:
        heaviest |= {"logprobs": sampler.most_logprobs(engine, 20)}
    batch = Batch(count, sampler.short(engine), sampler.held(engine, **heaviest))
    if count == 1:
        batch = Batch(1, sampler.short(engine, **heaviest))
    return replace(step, actions=[batch], spot_checks=[replace(batch, size=min(count, 2))])


def _user_requests(engine: Engine, own: Sequence[Request]) -> PlannedStep:
    actions: list[Action] = []
    for action in user_plan.grouped(own, engine.model, engine.max_admitted, engine.cores):
        actions.append(action)
        if isinstance(action, Request) and action.path == user_plan.LOAD_ADAPTER:
            # Only a request shows that the adapter works.
            actions += filter(None, [smallest(engine, str(action.body.get("lora_name")))])
    note = "" if own else "`warmup` lists no requests of your own."
    return PlannedStep(USER_STEP, actions, note, user_plan.misplaced_expect(own), required=True)


_Builder = Callable[..., PlannedStep]
# These also leave out what other skipped steps would have sent.
_LADDERS = (Step.PREFILL_SIZES, Step.FULL_CONTEXT)
_BUILDERS: dict[Step, _Builder] = {
    Step.COMPLETIONS: _completions,
    Step.CHAT: _chat,
    Step.STREAMING: _both_apis(Step.STREAMING, STREAM, STREAM),
    Step.LOGPROBS: _logprobs,
    Step.JSON_SCHEMA: _both_apis(Step.JSON_SCHEMA, requests.JSON_SCHEMA, requests.JSON_SCHEMA | GREEDY),
    Step.RESPONSES: _other_api(Step.RESPONSES, requests.response),
    Step.MESSAGES: _other_api(Step.MESSAGES, requests.message),
    Step.TOOL_CALLS: _tool_calls,
    Step.IMAGES: media_steps.images,
    Step.VIDEO: media_steps.video,
    Step.AUDIO: media_steps.audio,
    Step.TRANSCRIPTION: media_steps.transcription,
    Step.TRANSLATION: media_steps.translation,
    Step.SPEECH_OPTIONS: media_steps.speech_options,
    Step.EMBEDDINGS: _embeddings,
    Step.CLASSIFICATION: _classification,
    Step.SCORING: _scoring,
    Step.SAMPLER_KERNELS: _sampler_kernels,
    Step.LOGPROB_TOKEN_IDS: _logprob_token_ids,
    Step.SPECULATION: _speculation,
    Step.LORA: _lora,
    Step.PROMPT_EMBEDS: _prompt_embeds,
    Step.PREFILL_SIZES: prefills.prefill_sizes,
    Step.LONG_PROMPT: _long_prompt,
    Step.FULL_CONTEXT: prefills.full_context,
    Step.PROMPT_LOGPROBS: _prompt_logprobs,
    Step.FULL_BATCH: _full_batch,
}
