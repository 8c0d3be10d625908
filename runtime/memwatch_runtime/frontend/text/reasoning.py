"""Separates a model's thinking from its answer, as the text arrives."""

from memwatch_runtime.settings import ReasoningName


class Reasoning:
    """Splits one sequence's text into thinking and answer.

    Thinking lies between the markers at the very start of the output. Later markers are ordinary text.
    """

    def __init__(self, parser: ReasoningName, prompt: str) -> None:
        self.markers = self._opening, self._closing = (
            ("◁think▷", "◁/think▷") if parser == "kimi" else ("<think>", "</think>")
        )
        # A chat template may open the thinking itself, or close it. R1 thinks even with no opening.
        prompt = prompt.rstrip()
        self._thinking = prompt.endswith(self._opening) or (
            parser == "deepseek-r1" and not prompt.endswith(self._closing)
        )
        self._at_start, self._after_marker, self._held = True, False, ""

    def push(self, text: str, is_last: bool) -> tuple[str, str]:
        """Takes more text, and returns the thinking and the answer that are ready to send.

        It keeps back text that could still become a marker, and drops white space after a marker.
        """
        text, self._held, thought = self._held + text, "", ""
        if self._at_start:
            if (start := text.lstrip()).startswith(self._opening):
                text, self._thinking, self._after_marker = start.removeprefix(self._opening), True, True
            elif self._opening.startswith(start) and not is_last:
                self._held = text
                return "", ""
            self._at_start = False
        if self._thinking:
            thought, closed, text = self._trimmed(text).partition(self._closing)
            if closed:
                self._thinking, self._after_marker = False, True
            elif not is_last:
                cut = next(at for at in range(len(thought) + 1) if self._closing.startswith(thought[at:]))
                thought, self._held = thought[:cut], thought[cut:]
        return thought, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._after_marker:
            text = text.lstrip()
            self._after_marker = not text
        return text
