"""`shoal chat`, through pipes and in a terminal."""

import contextlib
import fcntl
import os
import pty
import re
import select
import subprocess
import termios

import pytest
from mock_worker import MockWorker
from raw_http import IDLE
from scripted_model import DELAY, cue, scripted_server
from shoal_process import PROGRAM


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--reasoning-parser", "deepseek-v3", "--api-key", "key"]
    with scripted_server(tmp_path_factory.mktemp("chat"), *flags) as server:
        yield server


def command(server, *flags):
    return [PROGRAM, "chat", "--url", server.url, "--api-key", "key", "--temperature", "0", *flags]


def chat(server, lines, *flags):
    text = "".join(line + "\r\n" for line in lines)
    return subprocess.run(command(server, *flags), input=text, capture_output=True, text=True)


def test_only_the_answer_goes_to_stdout_and_it_cannot_drive_a_terminal(server):
    result = chat(server, [cue("Hm.</think>深\x1b[2J", thinking=True)], "--thinking", "on")
    assert (result.returncode, result.stdout) == (0, "深\\x1b[2J\n")
    summary = r"\[12 tokens, the first after [\d.]+ s, [\d.]+ tokens/s\]"
    assert re.fullmatch(rf"Hm\.\n\n{summary}\n", result.stderr)


def test_a_conversation_is_remembered_until_it_is_cleared(server):
    def recall(seen):
        """A message after which the model repeats `seen`, if that is what came before."""
        return cue(seen).removeprefix(seen)

    history = "[assistant]one[user]"
    fresh = "[system]Be brief.[user]"
    lines = [cue("one"), "", recall(history), "/clear", recall(fresh), "/exit", cue("unsent")]
    assert chat(server, lines, "--system", "Be brief.").stdout == f"one\n{history}\n{fresh}\n"


def test_a_refusal_gives_the_reason_and_the_remedy(server):
    too_long = chat(server, ["a" * 5000])
    assert too_long.returncode == 1
    assert re.search("maximum context length.*\n.*/clear", too_long.stderr)
    assert "--api-key" in chat(server, ["Hi"], "--api-key", "wrong").stderr


class Terminal:
    """The program, with a terminal of its own, which it must leave as it found it."""

    def __init__(self, words, env=None, **streams):
        self.ours, self.theirs = pty.openpty()
        termios.tcsetwinsize(self.ours, (24, 80))
        self.modes = termios.tcgetattr(self.ours)
        self.process = subprocess.Popen(
            words,
            **dict.fromkeys(["stdin", "stdout", "stderr"], self.theirs) | streams,
            env={"TERM": "xterm"} | (env or {}),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        self.shown = b""

    def read_until(self, text):
        start = len(self.shown)
        while self.shown.find(text, start) < 0:
            assert select.select([self.ours], [], [], 30)[0], self.shown
            self.shown += os.read(self.ours, 1)
        return self.shown[start:]

    def type(self, keys):
        """Waits for the prompt first."""
        self.read_until(b"\n> ")
        os.write(self.ours, keys.encode())

    def __enter__(self):
        return self

    def __exit__(self, failed, *_):
        try:
            if not failed:
                assert self.process.wait(30) == 0
                assert termios.tcgetattr(self.ours) == self.modes
        finally:
            self.process.kill()
            self.process.wait()
            os.close(self.ours)
            os.close(self.theirs)


def test_in_a_terminal_reasoning_is_dim_and_ctrl_c_stops_only_the_reply(chat_server, server):
    with Terminal(command(server, "--thinking", "on")) as terminal:
        terminal.type("X</think>Y" + "." * (DELAY - 4) + "\r")
        assert b"\x1b[2mX\x1b[0m" in terminal.read_until(b"\x1b[0mY")
        terminal.type("/exit\r")

    with Terminal(command(chat_server)) as terminal:
        terminal.type("Write a very long story.\r")
        chat_server.wait_for_load(num_reqs=1)
        os.write(terminal.ours, b"\x03")
        terminal.read_until(b"[interrupted]")
        chat_server.wait_for_load(**IDLE)
        terminal.type("\x04")


def messages_from(typed, leave="\x04", **options):
    """What the server gets, when each of `typed` is typed at a prompt, and what was shown."""
    done = {"choices": [{"delta": {"content": "ok"}, "finish_reason": "stop"}]}
    with contextlib.ExitStack() as stack:
        mock = stack.enter_context(MockWorker(lambda call: call.stream(done)))
        terminal = stack.enter_context(Terminal(command(mock), **options))
        for keys in typed:
            terminal.type(keys)
            terminal.read_until(b"ok\r\n")
        terminal.type(leave)
    return [body["messages"][-1]["content"] for _, body in mock.calls], terminal.shown


LEFT, UP, DELETE = "\x1b[D", "\x1b[A", "\x1b[3~"


def test_a_line_can_be_edited_and_recalled_and_is_stored_nowhere(tmp_path):
    edits = {
        f"深海é🙂\x7f{LEFT}{LEFT}{DELETE}x\x01<\x05>\r": "<深xé>",
        "dropped\x03one two\x17three\x1b\rfour\r": "one three\nfour",
        f"{UP}{UP}!\r": "<深xé>!",
    }
    env = {"HOME": str(tmp_path), "TERM": "a-terminal-of-next-year"}
    sent, shown = messages_from(edits, leave="\x03", env=env)
    assert shown.startswith(b"\x1b[2mmock.")
    assert sent == list(edits.values())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("line_break", ["\r", "\n", "\r\n"])
def test_a_pasted_block_is_one_message(line_break):
    block = "def f():\n\treturn '深'\n\n/exit\n" + "long " * 300 + "line"
    pasted = block.replace("\n", line_break)
    marked = f"See:\x1b[200~{pasted}{line_break}\x1b[201~Why?\r"
    sent, shown = messages_from([marked, pasted + line_break, UP + "\r"])
    assert sent == [f"See:{block}\nWhy?", block, block]
    assert re.findall(rb"\x1b\[\?2004(.)", shown) == [b"h", b"l"] * 3 + [b"h"]


def test_it_edits_in_a_dumb_terminal_and_with_stderr_elsewhere():
    sent, shown = messages_from(["ab\x7f\rc\r"], env={"TERM": "dumb"}, stderr=subprocess.DEVNULL)
    assert (sent, b"\x1b" in shown) == (["a\nc"], False)
