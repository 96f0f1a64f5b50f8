"""Which variables a function may still read at each statement. The others needn't be kept where paths meet."""

import ast
from collections.abc import Iterable

Names = frozenset[str]


def read_names(nodes: Iterable[ast.AST]) -> Names:
    """Every name that some code reads."""
    found = (node for root in nodes for node in ast.walk(root))
    return frozenset(node.id for node in found if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store))


def _plain_targets(target: ast.expr) -> Names:
    if isinstance(target, ast.Tuple | ast.List):
        return Names().union(*map(_plain_targets, target.elts))
    return Names([target.id] if isinstance(target, ast.Name) else [])


class Liveness:
    """The live variables of a function's body.

    Attributes:
        after: Those after each statement.
        at_head: Those at the start of each round of a loop.
    """

    def __init__(self, body: list[ast.stmt]) -> None:
        self.after: dict[ast.stmt, Names] = {}
        self.at_head: dict[ast.stmt, Names] = {}
        nodes = [node for statement in body for node in ast.walk(statement)]
        # Inner functions and exception handlers may run at any time.
        always = read_names(node for node in nodes if isinstance(node, ast.FunctionDef | ast.Lambda))
        self._always = always | read_names(node for node in nodes if isinstance(node, ast.ExceptHandler))
        self._jumps: list[Names] = []  # for each loop around: what is live at its head, which covers its end too
        self._before_block(body, self._always)

    def _before_block(self, body: list[ast.stmt], live: Names) -> Names:
        for statement in reversed(body):
            self.after[statement] = live
            live = self._before(statement, live) | self._always
        return live

    def _before(self, node: ast.stmt, live: Names) -> Names:
        if isinstance(node, ast.Assign):
            return live.difference(*map(_plain_targets, node.targets)) | read_names([node])
        if isinstance(node, ast.AugAssign):
            return live | read_names([node]) | _plain_targets(node.target)
        if isinstance(node, ast.If):
            return self._before_block(node.body, live) | self._before_block(node.orelse, live) | read_names([node.test])
        if isinstance(node, ast.With):
            return self._before_block(node.body, live) | read_names(node.items)
        if isinstance(node, ast.For | ast.While):
            return self._before_loop(node, live)
        if isinstance(node, ast.Break | ast.Continue):
            return self._jumps[-1]
        if isinstance(node, ast.Return):
            return read_names([node])

        blocks = []
        if isinstance(node, ast.Try):
            blocks = [node.finalbody, node.body, node.orelse, *(handler.body for handler in node.handlers)]
            if node.finalbody and self._jumps:  # a break or a continue may go on from its end
                live |= self._jumps[-1]
        elif isinstance(node, ast.Match):
            blocks = [case.body for case in node.cases]
        live |= read_names([node])
        around = self._always
        for block in blocks:
            self._always |= live
            live |= self._before_block(block, live)
        self._always = around
        return live

    def _before_loop(self, node: ast.For | ast.While, live: Names) -> Names:
        head = live | self._before_block(node.orelse, live)
        head |= read_names([node.test if isinstance(node, ast.While) else node.target])
        bound = _plain_targets(node.target) if isinstance(node, ast.For) else Names()
        while True:
            self._jumps.append(head)
            more = self._before_block(node.body, head) - bound
            self._jumps.pop()
            if more <= head:
                break
            head |= more
        self.at_head[node] = head
        return head | read_names([node.iter]) if isinstance(node, ast.For) else head
