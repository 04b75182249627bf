"""A decoder's layers as a user's own model file would write them, over transformers' weights."""

import torch
import torch.nn.functional as F
import transformers

from model_patches import blocks
from model_patches.checkpoints import text_config
from model_patches.checkpoints.weights import draw


def random_model(size, device, dtype, **overrides):
    config = transformers.Qwen3_5MoeTextConfig(**text_config(size, **overrides))
    config._experts_implementation = "eager"
    generator = torch.Generator(device).manual_seed(0)
    with torch.device(device):
        model = transformers.Qwen3_5MoeTextModel(config).requires_grad_(False).eval()
    for name, parameter in model.named_parameters():
        parameter.data = draw(name, parameter.shape, generator).to(dtype)
    return model


def joined(*linears):
    return torch.cat([linear.weight for linear in linears])


class Decoder:
    def __init__(self, model, sequences=1):
        self.model, config = model, model.config
        self.eps, weight = config.rms_norm_eps, model.norm.weight
        positions = torch.arange(64, device=weight.device).expand(3, 1, -1)
        cos, sin = (t[0].chunk(2, -1)[0] for t in model.rotary_emb(weight, positions))
        self.cos_sin = torch.cat([cos, sin], dim=1)
        self.mixers = [self._mixer(layer, sequences) for layer in model.layers]
        self.moes = [self._moe(layer.mlp) for layer in model.layers]

    def _moe(self, mlp):
        shared = mlp.shared_expert
        return blocks.MoeWeights(
            mlp.gate.weight,
            mlp.experts.gate_up_proj,
            mlp.experts.down_proj,
            self.model.config.num_experts_per_tok,
            (
                mlp.shared_expert_gate.weight,
                joined(shared.gate_proj, shared.up_proj),
                shared.down_proj.weight,
            ),
        )

    def _mixer(self, layer, sequences):
        if hasattr(layer, "self_attn"):
            m = layer.self_attn
            norms = m.q_norm.weight, m.k_norm.weight, self.eps
            qkv = joined(m.q_proj, m.k_proj, m.v_proj)
            sections = self.model.config.rope_parameters["mrope_section"]
            return blocks.AttentionWeights(qkv, *norms, m.o_proj.weight, self.cos_sin, sections), []
        m, conv = layer.linear_attn, layer.linear_attn.conv1d.weight[:, 0]
        inputs = joined(m.in_proj_qkv, m.in_proj_z), joined(m.in_proj_b, m.in_proj_a)
        weights = blocks.GdnWeights(
            *inputs, conv, m.A_log, m.dt_bias, m.norm.weight, self.eps, m.out_proj.weight
        )
        shape = sequences, m.num_v_heads, m.head_v_dim, m.head_k_dim
        wide = torch.promote_types(conv.dtype, torch.float32)
        history = conv.new_zeros(sequences, len(conv), conv.shape[1] - 1)
        return weights, blocks.GdnState(history, conv.new_zeros(shape, dtype=wide))

    def __call__(self, x, positions, static_weights=False):
        """The next tokens of one sequence."""
        residual, options = None, {"static_weights": static_weights}
        starts = torch.tensor([0, len(x)], device=x.device) if len(x) > 1 else None
        for layer, (weights, state), moe in zip(
            self.model.layers, self.mixers, self.moes, strict=True
        ):
            norm = blocks.InputNorm(residual, layer.input_layernorm.weight, self.eps)
            if isinstance(weights, blocks.GdnWeights):
                state = state._replace(starts=starts)
                x, residual = blocks.gdn_block(x, weights, state, norm, **options)
            else:
                attend = causal_attention(state)
                x, residual = blocks.attention_block(x, weights, positions, attend, norm, **options)
            norm = blocks.InputNorm(residual, layer.post_attention_layernorm.weight, self.eps)
            x, residual = blocks.moe_block(x, moe, norm, **options)
        return self.model.norm(x + residual)


def causal_attention(cache):
    def attend(query, key, value):
        cache.append((key, value))
        keys, values = (torch.cat(part).transpose(0, 1) for part in zip(*cache, strict=True))
        seen = query.new_ones(len(query), keys.shape[1], dtype=torch.bool)
        seen = seen.tril(keys.shape[1] - len(query))
        out = F.scaled_dot_product_attention(
            query.transpose(0, 1), keys, values, seen, enable_gqa=True
        )
        return out.transpose(0, 1)

    return attend
