"""The text of one LLVM function, as it is being written."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Block:
    """A basic block. It stays open until it is known where it leads."""

    label: str
    lines: list[str] = field(default_factory=list)


class Code:
    """Appends instructions to the current `block`. Operands are text, and addresses are `i64` like all else."""

    def __init__(self) -> None:
        self._n_names = 0
        self.blocks: list[Block] = []
        self.block = self.new_block()

    def new_name(self) -> str:
        """A name for an instruction's result."""
        self._n_names += 1
        return f"%v{self._n_names}"

    def new_block(self) -> Block:
        """An empty block, which nothing leads to yet."""
        self.blocks.append(Block(f"b{len(self.blocks)}"))
        return self.blocks[-1]

    def do(self, instruction: str) -> None:
        """Append an instruction that has no result."""
        self.block.lines.append(instruction)

    def emit(self, instruction: str) -> str:
        """Append an instruction, and return its result."""
        name = self.new_name()
        self.block.lines.append(f"{name} = {instruction}")
        return name

    def compute(self, operation: str, a: str | int, b: str | int) -> str:
        """An operation on two words, such as "add" or "icmp eq"."""
        return self.emit(f"{operation} i64 {a}, {b}")

    def pointer(self, address: str, offset: int | str = 0) -> str:
        """An address plus an offset in bytes, as LLVM's `ptr`."""
        start = "%context" if address == "%context" else self.emit(f"inttoptr i64 {address} to ptr")
        return self.emit(f"getelementptr i8, ptr {start}, i64 {offset}") if offset else start

    def load(self, address: str, offset: int | str = 0) -> str:
        """The word at an address plus an offset."""
        return self.emit(f"load i64, ptr {self.pointer(address, offset)}")

    def store(self, address: str, offset: int | str, word: str | int) -> None:
        """Write a word to an address plus an offset."""
        self.do(f"store i64 {word}, ptr {self.pointer(address, offset)}")

    def jump(self, target: Block) -> None:
        """End the current block."""
        self.do(f"br label %{target.label}")

    def fork(self, condition: str) -> tuple[Block, Block]:
        """End the current block with a test of an `i1`. Returns the blocks for true and for false."""
        yes = self.new_block()
        no = self.new_block()
        self.do(f"br i1 {condition}, label %{yes.label}, label %{no.label}")
        return yes, no

    def switch(self, word: str, options: list[int]) -> list[Block]:
        """End the current block with a choice by a word, which is one of the options. Returns a block for each."""
        blocks = [self.new_block() for _ in options]
        pairs = zip(options[1:], blocks[1:], strict=True)
        cases = " ".join(f"i64 {option}, label %{block.label}" for option, block in pairs)
        self.do(f"switch i64 {word}, label %{blocks[0].label} [{cases}]")
        return blocks

    def body(self) -> str:
        """The text of all blocks."""
        return "\n".join(f"{block.label}:\n" + "\n".join(block.lines) for block in self.blocks)
