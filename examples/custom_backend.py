"""A backend of your own. This one counts the operators in a training step, and runs them as they are."""

from collections import Counter

import torch

import lockstep


def counting(module, example_inputs):
    operators = Counter(str(node.target) for node in module.graph.nodes if node.op == "call_function")
    print(operators.most_common(3))
    return module.forward


model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


@lockstep.compile(backend=counting)
def step(x):
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


for _ in range(3):
    step(torch.randn(4, 8))

print(lockstep.stats(step))
