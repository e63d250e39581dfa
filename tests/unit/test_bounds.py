"""Which branches set the bound of a loop. The first `if` is taken, and the last loop is the one that ended early."""

import ast
import textwrap

import pytest

from hangdoctor.analysis.user_code import bounds
from hangdoctor.analysis.user_code.outline import statements_of

SETS = {
    "in_the_same_function": """
        start = 0
        if exists(path):
            start = load(path)["epoch"] + 1
        for epoch in range(start, args.epochs): train()
    """,
    "of_a_while": """
        if exists(path):
            start = load(path)
        while start < steps:
            start += 1
    """,
    "by_an_early_return": """
        def resume():
            if not exists(path):
                return 0
            return load(path)
        def main():
            model, start = build(), resume()
            for epoch in range(start, 9): train()
    """,
    "through_a_returned_variable": """
        def resume():
            epoch = 0
            if exists(path):
                epoch = load(path)
            return epoch
        def main():
            start = resume()
            for epoch in range(start, 9): train()
    """,
}
DOES_NOT = {
    "shared_afterwards": """
        if rank == 0:
            start = load(path)
        start = broadcast(start)
        for epoch in range(start, steps): train()
    """,
    "shared_before_it_is_returned": """
        def resume():
            if rank == 0:
                epoch = load(path)
            epoch = broadcast(epoch)
            return epoch
        def main():
            start = resume()
            for epoch in range(start, steps): train()
    """,
    "a_progress_bar": """
        if rank == 0:
            loader = tqdm(loader)
        for step in range(len(loader)): train()
    """,
    "beside_the_length_of_the_data": """
        if rank == 0:
            start = 0
        for step in range(start, len(loader)): train()
    """,
    "another_functions_variable": """
        def report():
            if rank == 0:
                steps = 1
        def main(steps):
            for step in range(steps): train()
    """,
    "another_attribute": """
        if rank == 0:
            args.quiet = False
        for step in range(args.steps): train()
    """,
    "after_the_loop": """
        for step in range(steps): train()
        if rank == 0:
            steps = 0
    """,
}


def bounds_set(text):
    sources = {"job.py": textwrap.dedent(text)}
    statements = sorted(statements_of(sources, "job.py"), key=lambda each: each.line)
    choice = next(each for each in statements if each.is_choice)
    loop = [each for each in statements if each.is_loop][-1]
    found = (each for each in bounds.of(loop.node) if bounds.is_set_by(sources, each, loop, choice, choice.node.body))
    return [ast.unparse(each) for each in found]


@pytest.mark.parametrize("name", SETS)
def test_a_branch_that_sets_the_start(name):
    assert bounds_set(SETS[name]) == ["start"]


@pytest.mark.parametrize("name", DOES_NOT)
def test_a_branch_that_leaves_the_bounds_alone(name):
    assert bounds_set(DOES_NOT[name]) == []
