"""A tiny Qwen3.5 and its MTP head, trained on `language` in transformers' layers.

Random weights accept no drafts, and so hide every fault in taking a draft back.
"""

import copy
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy

from model_patches.checkpoints import text_config, write_config
from model_patches.checkpoints.weights import draw, split_experts
from tests import language

_STEPS, _BATCH, _LENGTH = 130, 4, 64
# The real head sizes, so that a GPU runs its tuned kernels.
_SIZES = {"vocab_size": language.VOCABULARY, "max_position_embeddings": 8192, "hidden_size": 128}
_SIZES |= {"num_hidden_layers": 3, "full_attention_interval": 3}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
_SIZES |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
DENSE = text_config("27B", **_SIZES, intermediate_size=128)
MOE = text_config("tiny", **_SIZES, experts_implementation="eager")


class _MtpHead(torch.nn.Module):
    """transformers has no MTP head, but a text model of one attention layer is most of one."""

    def __init__(self, text_model):
        super().__init__()
        config, size = copy.deepcopy(text_model.config), text_model.config.hidden_size
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        self.body = type(text_model)(config)
        del self.body.embed_tokens
        self.fc = torch.nn.Linear(2 * size, size, bias=False)
        self.pre_fc_norm_embedding = copy.deepcopy(text_model.norm)
        self.pre_fc_norm_hidden = copy.deepcopy(text_model.norm)

    def forward(self, embeddings, hidden):
        both = self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)
        joined = self.fc(torch.cat(both, dim=-1))
        return self.body(inputs_embeds=joined, use_cache=False).last_hidden_state


def _build(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, config.architectures[0])(config)
    model.mtp = _MtpHead(model.model)
    return model


def _stored_name(name):
    return name.replace("mtp.body.", "mtp.")


def _hidden_states(model, tokens):
    """The target's at each token, and the MTP head's at each but the first."""
    embeddings = model.model.embed_tokens(tokens)
    target = model.model(inputs_embeds=embeddings, use_cache=False).last_hidden_state
    return target, model.mtp(embeddings[:, 1:], target[:, :-1])


def _train(model):
    # A row of these two sees few tokens, and so must move further with each.
    rates = {"model.embed_tokens.weight": 0.2, "lm_head.weight": 0.01}
    groups = [{"params": [w], "lr": rates.get(n, 0.002)} for n, w in model.named_parameters()]
    optimizer = torch.optim.Adam(groups, betas=(0.8, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: min(1, 2 - 2 * s / _STEPS))
    text = language.text(_STEPS * _BATCH * (_LENGTH + 1), seed=-1)
    for batch in torch.tensor(text).view(_BATCH, _STEPS, -1).unbind(1):
        target, drafter = _hidden_states(model, batch[:, :-1])
        logits = model.lm_head(torch.cat([target, drafter], dim=1))
        labels = torch.cat([batch[:, 1:], batch[:, 2:]], dim=1)
        optimizer.zero_grad()
        cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
        optimizer.step()
        schedule.step()


def write_trained(folder, config=DENSE):
    """A checkpoint in bf16 with `mtp.*`. It is trained on the CPU, from fixed seeds."""
    write_config(folder, config)
    model, generator = _build(folder), torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        gain = 0.2 if name.endswith(("lm_head.weight", "o_proj.weight", "out_proj.weight")) else 1
        weight.data = gain * draw(name, weight.shape, generator)
    _train(model)
    stored = {
        part: rows.bfloat16()
        for name, weight in model.state_dict().items()
        for part, rows in split_experts(_stored_name(name), weight)
    }
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


class Drafting(NamedTuple):
    hidden: torch.Tensor  # (positions, hidden size): the MTP head's, after its final norm
    lm_head: torch.Tensor  # (vocabulary, hidden size)
    accepted: torch.Tensor  # (positions,): the target's greedy token, which a draft must equal
    following: torch.Tensor  # (positions,): the token that the text has there


@torch.no_grad()
def held_out_drafting(folder, sequences=64, length=64):
    """What the first draft of a step is chosen from, in float32. For a dense checkpoint."""
    model, stored = _build(folder), load_file(folder / "model.safetensors")
    model.load_state_dict({name: stored[_stored_name(name)] for name in model.state_dict()})
    tokens = torch.tensor([language.text(length + 2, seed) for seed in range(sequences)])
    target, drafter = _hidden_states(model, tokens[:, :-1])
    accepted = model.lm_head(target[:, 1:]).argmax(-1).flatten()
    head = model.lm_head.weight.detach()
    return Drafting(drafter.flatten(0, 1), head, accepted, tokens[:, 2:].flatten())
