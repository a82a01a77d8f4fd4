"""LighterGlue: the XFeat authors' small LightGlue (Lindenberger et al., ICCV 2023), built for inference.

Kornia has the general form. This one is a fixed graph that OpenVINO can convert, so a recovery need not load PyTorch.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

LAYER_COUNT = 6


class LighterGlue(nn.Module):
    """Maps two sets of points (N, 2) from -1 to 1, each with unit descriptors (N, 64), to three arrays.

    They are the index (N1,) of the best match of each point of the first set, its probability (N1,), and the index
    (N2,) of the best match of each point of the second set.
    """

    def __init__(self, state: dict[str, Tensor]) -> None:
        super().__init__()
        for name, value in state.items():
            if name.startswith("matcher."):
                self.register_buffer(name.removeprefix("matcher.").replace(".", "_"), value)

    def forward(self, points: Tensor, first: Tensor, other_points: Tensor, second: Tensor) -> tuple[Tensor, ...]:
        angles = [coordinates @ self.get_buffer("posenc_Wr_weight").T for coordinates in (points, other_points)]
        phases = [(angle.cos(), angle.sin()) for angle in angles]
        states = [self._apply_linear("input_proj", descriptors) for descriptors in (first, second)]
        for layer in range(LAYER_COUNT):
            name = f"transformers_{layer}"
            states = [
                self._apply_self_attention(f"{name}_self_attn", state, phase)
                for state, phase in zip(states, phases, strict=True)
            ]
            states = self._apply_cross_attention(f"{name}_cross_attn", states)

        head = f"log_assignment_{LAYER_COUNT - 1}"
        first, second = (self._apply_linear(f"{head}_final_proj", state) for state in states)
        similarity = first @ second.T * self.get_buffer("input_proj_bias").numel() ** -0.5
        rows, columns = (functional.logsigmoid(self._apply_linear(f"{head}_matchability", state)) for state in states)
        scores = similarity.log_softmax(1) + similarity.T.log_softmax(1).T + rows + columns.T
        return scores.argmax(1), scores.amax(1).exp(), scores.argmax(0)

    def _apply_self_attention(self, name: str, state: Tensor, phase: tuple[Tensor, Tensor]) -> Tensor:
        """Return `state` (N, C) after the self-attention block `name`.

        Queries and keys are rotated by `phase`, a rotary encoding, so that attention depends on relative positions.
        """
        weight, bias = (self.get_buffer(f"{name}_Wqkv_{part}") for part in ("weight", "bias"))
        cos, sin = phase

        # Rows are interleaved as query, key and value; within each of those, as x and y.
        def project_and_rotate(first_row: int) -> Tensor:
            x, y = (functional.linear(state, weight[row::6], bias[row::6]) for row in (first_row, first_row + 3))
            return torch.cat([x * cos - y * sin, y * cos + x * sin], 1)

        message = _compute_attention(
            project_and_rotate(0), project_and_rotate(1), functional.linear(state, weight[2::3], bias[2::3])
        )
        return self._update_state(name, state, self._apply_linear(f"{name}_out_proj", message))

    def _apply_cross_attention(self, name: str, states: list[Tensor]) -> list[Tensor]:
        """Return both `states` (N, C) after the cross-attention block `name`."""
        keys, values = ([self._apply_linear(f"{name}_{part}", state) for state in states] for part in ("to_qk", "to_v"))
        messages = (_compute_attention(keys[side], keys[1 - side], values[1 - side]) for side in (0, 1))
        return [
            self._update_state(name, state, self._apply_linear(f"{name}_to_out", message))
            for state, message in zip(states, messages, strict=True)
        ]

    def _update_state(self, name: str, state: Tensor, message: Tensor) -> Tensor:
        """Return `state` plus the output of the feed-forward network of block `name` for `state` and `message`."""
        hidden = self._apply_linear(f"{name}_ffn_0", torch.cat([state, message], 1))
        gain, bias = (self.get_buffer(f"{name}_ffn_1_{part}") for part in ("weight", "bias"))
        hidden = functional.gelu(functional.layer_norm(hidden, gain.shape, gain, bias))
        return state + self._apply_linear(f"{name}_ffn_3", hidden)

    def _apply_linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self.get_buffer(f"{name}_weight"), self.get_buffer(f"{name}_bias"))


def _compute_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(queries[None, None], keys[None, None], values[None, None])[0, 0]
