"""Draws the tokens of `generate` with `ops.sample`."""

import copy
import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import GenerationMixin, LogitsProcessor, LogitsProcessorList

from polyops import ArgumentError, ops
from polyops.transformers._parts import LeftAlone, Methods, stock_class

# In the order in which `ops.sample` applies them. Each has an attribute of its option's name.
_WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


class _Draw(LogitsProcessor):
    """Gives scores whose highest is the token drawn, so that the model's own loop takes it as in greedy decoding."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens = ops.sample(scores, **self.options)
        if -1 in (drawn := tokens.tolist()):
            raise ArgumentError(f"generate: row {drawn.index(-1)} cannot be sampled: its scores hold NaN, or only -inf")
        return torch.zeros_like(scores).scatter_(-1, tokens[..., None], 1.0)


def _drawing(processors: list[Any]) -> LogitsProcessorList:
    """The processors, with a draw in place of those at the end that `ops.sample` can do."""
    processors, options = list(processors), {}
    for name, warper in reversed(_WARPERS.items()):
        if processors and type(last := processors[-1]) is warper:
            if (getattr(last, "filter_value", -math.inf), getattr(last, "min_tokens_to_keep", 1)) != (-math.inf, 1):
                break
            options[name] = getattr(processors.pop(), name)
    return LogitsProcessorList([*processors, _Draw(options)])


@dataclass(frozen=True)
class Sampler:
    def __str__(self) -> str:
        return "sampler of generate"

    def methods(self, stock: Any) -> Methods:
        @functools.wraps(stock._sample)
        def _sample(
            model: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            *args: Any,
            **kwargs: Any,
        ) -> Any:
            returns_scores = generation_config.return_dict_in_generate and generation_config.output_scores
            is_served = generation_config.do_sample and not returns_scores and (input_ids.is_cuda or input_ids.is_cpu)
            # A compiled loop runs ahead of the GPU, and the check of each token would hold it back.
            if is_served and not model._valid_auto_compile_criteria(kwargs, generation_config):
                logits_processor, generation_config = _drawing(logits_processor), copy.copy(generation_config)
                generation_config.do_sample = False
            return stock._sample(
                model, input_ids, logits_processor, stopping_criteria, generation_config, *args, **kwargs
            )

        return {"_sample": _sample}


def recognise(module: nn.Module) -> Sampler | None:
    if not isinstance(module, GenerationMixin):
        return None
    if stock_class(module)._sample is not GenerationMixin._sample:
        raise LeftAlone("it has a sampling loop of its own")
    return Sampler()
