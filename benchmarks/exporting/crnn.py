"""A text recognizer with seeded weights: seven convolutions, and two bidirectional LSTMs.

With a hidden size of 256 it is the usual CRNN, of 8.3 million parameters.
"""

from __future__ import annotations

from typing import Any

from torch import nn

from benchmarks.catalog import CRNNS

HEIGHT = 32  # of a line of text
_CHARACTERS = 37  # letters, digits and CTC's blank
# Each convolution's channels as a share of the hidden size, and the stride of the pool after it.
_STAGES = ((1 / 4, (2, 2)), (1 / 2, (2, 2)), (1, None), (1, (2, 1)), (2, None), (2, (2, 1)))


class _Crnn(nn.Module):  # type: ignore[misc]
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.convolutions, channels = nn.Sequential(), 1
        for share, stride in _STAGES:
            self._add_convolution(channels, int(share * hidden), kernel=3, padding=1)
            channels = int(share * hidden)
            if stride:
                self.convolutions.append(nn.MaxPool2d(2, stride, padding=(0, 2 - stride[1])))
        self._add_convolution(channels, channels, kernel=2, padding=0)  # which leaves one row
        self.first = nn.LSTM(channels, hidden, bidirectional=True)
        self.second = nn.LSTM(hidden, hidden, bidirectional=True)
        self.projection, self.head = (nn.Linear(2 * hidden, n) for n in (hidden, _CHARACTERS))

    def _add_convolution(self, inputs: int, outputs: int, *, kernel: int, padding: int) -> None:
        convolution = nn.Conv2d(inputs, outputs, kernel, padding=padding, bias=False)
        self.convolutions.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU()])

    def forward(self, lines: Any) -> Any:
        """An LSTM breaks torch.compile's graph. Inside a loop, it would leave all uncompiled."""
        columns = self.convolutions(lines).squeeze(2).permute(2, 0, 1)
        x = self.projection(self.first(columns)[0])
        return self.head(self.second(x)[0]).transpose(0, 1)


def network(name: str) -> Any:
    """Return one of `CRNNS`, whose batch norms have no statistics yet."""
    return _Crnn(CRNNS[name])
