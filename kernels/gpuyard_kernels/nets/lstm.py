"""A character model."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpuyard_kernels.nets.network import Network, Score, TrainingDefaults

EMBEDDING = 32
_PROMPT_RUN = 256


class Peepholes(nn.Module):
    """Graves's LSTM, whose gates also see the cell. It is called as nn.LSTM is, and has its gates in that order."""

    def __init__(self, inputs: int, hidden: int, layers: int) -> None:
        super().__init__()
        self.inputs = nn.ModuleList(nn.Linear(hidden if at else inputs, 4 * hidden) for at in range(layers))
        self.recurrent = nn.Parameter(torch.empty(layers, 4 * hidden, hidden))
        self.peepholes = nn.Parameter(torch.empty(layers, 3, hidden))

    def forward(self, values: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        ends = []
        for entry, recurrent, peepholes, output, cell in zip(
            self.inputs, self.recurrent.mT, self.peepholes, *state, strict=True
        ):
            (to_input, to_forget, to_output), outputs = peepholes, []
            for given in entry(values).unbind():
                input_, forget, fresh, gate = torch.addmm(given, output, recurrent).chunk(4, 1)
                kept = forget.addcmul(cell, to_forget).sigmoid() * cell
                cell = kept.addcmul(input_.addcmul(cell, to_input).sigmoid(), fresh.tanh())
                output = gate.addcmul(cell, to_output).sigmoid() * cell.tanh()
                outputs.append(output)
            values = torch.stack(outputs)
            ends.append((output, cell))
        return values, (torch.stack([end[0] for end in ends]), torch.stack([end[1] for end in ends]))


class CharLstm(Network):
    """A row is a run of characters' numbers, whose last is the next row's first. Its loss is their mean."""

    defaults = TrainingDefaults(
        {"adam": 8e-3, "rmsprop": 3e-3, "adagrad": 5e-2, "sgd": 1.0}, steps=2000, epochs=(1, 40), clip=1
    )

    def __init__(self, characters: int, hidden: int, layers: int, peepholes: bool, seed: int = 0) -> None:
        super().__init__()
        self._state_shape, self.carry_width = (2, layers, hidden), 2 * layers * hidden
        self.embedding = nn.Embedding(characters, EMBEDDING)
        self.lstm = Peepholes(EMBEDDING, hidden, layers) if peepholes else nn.LSTM(EMBEDDING, hidden, layers)
        self.head = nn.Linear(hidden, characters)
        generator = torch.Generator().manual_seed(seed)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -(hidden**-0.5), hidden**-0.5, generator)
        nn.init.normal_(self.embedding.weight, generator=generator)

    def forward(self, characters: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
        """From rows x time, the logits as time x rows x characters, and the next carry."""
        state = carry.reshape(-1, *self._state_shape).permute(1, 2, 0, 3).contiguous()
        values, ends = self.lstm(self.embedding(characters.T), (state[0], state[1]))
        return self.head(values), torch.stack(ends).detach().permute(2, 0, 1, 3).flatten(1).float()

    def score(self, *batch: Tensor) -> Score:
        characters = batch[0].long()
        logits, carry = self(characters[:, :-1], batch[1])
        loss = functional.cross_entropy(logits.flatten(0, 1).float(), characters.T[1:].flatten(), reduction="sum")
        return Score(loss / len(logits), carry=carry)

    @torch.no_grad()
    def sample(self, prompt: Sequence[int], seed: int, temperature: float) -> Iterator[int]:
        """The characters that follow `prompt`, without end. A temperature of 0 takes the likeliest each time.

        It never draws character 0, which stands for all that are too rare to have a number.
        """
        generator, device = torch.Generator().manual_seed(seed), self.head.weight.device
        carry, unread = torch.zeros(1, self.carry_width, device=device), prompt
        while True:
            for start in range(0, len(unread), _PROMPT_RUN):
                logits, carry = self(torch.tensor([unread[start : start + _PROMPT_RUN]], device=device), carry)
            odds = logits[-1, 0, 1:].cpu().double()
            if temperature:
                # Less the largest, so that a tiny temperature overflows nothing.
                drawn = torch.multinomial(((odds - odds.max()) / temperature).softmax(0), 1, generator=generator)
            else:
                drawn = odds.argmax()
            unread = [1 + int(drawn)]
            yield unread[0]
