// `shoal chat`: a conversation with a running server, in a terminal or through pipes.

#include "apps/chat/chat_command.h"

#include <unistd.h>

#include <csignal>
#include <iostream>

#include "apps/chat/chat_session.h"
#include "apps/chat/line_editor.h"
#include "apps/shared/client_flags.h"
#include "apps/shared/remote_server.h"
#include "base/standard_streams.h"
#include "base/trim.h"
#include "text/tokenizer/unicode.h"

namespace shoal {
namespace {

struct ChatOptions {
  std::optional<std::string> url = fmt::format("{}:{}", client::kUsualHost, client::kUsualPort);
  client::ClientOptions connection;
  client::ChatSettings settings;
  std::string no_color;
  std::string terminal;
};

// While it lives, Ctrl-C ends the reply and not the program.
class Interruption {
 public:
  Interruption() {
    sigemptyset(&set_);
    sigaddset(&set_, SIGINT);
    pthread_sigmask(SIG_BLOCK, &set_, nullptr);
  }
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption() { pthread_sigmask(SIG_UNBLOCK, &set_, nullptr); }

  bool came() const {
    const timespec now{};
    return sigtimedwait(&set_, nullptr, &now) == SIGINT;
  }

 private:
  sigset_t set_{};
};

// A model's text must not drive the terminal.
std::string without_controls(std::string_view utf8) {
  std::string shown;
  for (size_t offset = 0; offset < utf8.size();) {
    const char32_t c = next_character(utf8, offset);
    if ((c < ' ' && c != '\n' && c != '\t') || (c >= 0x7F && c < 0xA0)) {
      shown += fmt::format("\\x{:02x}", static_cast<uint32_t>(c));
    } else {
      append_character(shown, c);
    }
  }
  return shown;
}

// Only the answer goes to stdout, so that it can be piped. The rest goes to stderr, dimmed.
class Screen {
 public:
  explicit Screen(bool may_dim) : dims_(may_dim && isatty(STDERR_FILENO) != 0) {}

  void aside(std::string_view text) const {
    fmt::print(stderr, "{}{}{}", dims_ ? "\x1b[2m" : "", without_controls(text),
               dims_ ? "\x1b[0m" : "");
  }

  void show(const client::ChatDelta& delta) {
    if (!delta.reasoning.empty()) aside(delta.reasoning);
    in_reasoning_ |= !delta.reasoning.empty();
    if (delta.content.empty()) return;
    if (std::exchange(in_reasoning_, false)) aside("\n\n");
    std::cout << without_controls(delta.content);
    flush_output();
  }

  void end_reply() {
    if (std::exchange(in_reasoning_, false)) aside("\n");
    std::cout << '\n';
    flush_output();
  }

 private:
  bool dims_;
  bool in_reasoning_ = false;
};

std::string summary(const client::ChatTurn& turn) {
  if (turn.finish_reason.empty()) return "[interrupted]\n";
  std::string text =
      fmt::format("[{} tokens, the first after {:.2f} s", turn.tokens, turn.first_token_seconds);
  if (turn.tokens > 1 && turn.later_seconds > 0) {
    text +=
        fmt::format(", {:.1f} tokens/s", static_cast<double>(turn.tokens - 1) / turn.later_seconds);
  }
  return text + (turn.finish_reason == "stop" ? "" : "; ended by " + turn.finish_reason) + "]\n";
}

std::optional<std::string> read_piped_line() {
  std::string line;
  return std::getline(std::cin, line) ? std::optional(line) : std::nullopt;
}

void take_turn(client::ChatSession& session, const std::string& message, Screen& screen) {
  const Interruption interruption;
  const client::ChatTurn turn = session.say(
      message, [&](const client::ChatDelta& delta) { screen.show(delta); },
      [&] { return interruption.came(); });
  screen.end_reply();
  screen.aside(summary(turn));
}

void run_chat(const ChatOptions& options) {
  const bool interactive = isatty(STDIN_FILENO) != 0;
  std::optional<client::LineEditor> editor;
  if (interactive) editor.emplace(options.terminal == "dumb");
  client::ChatSession session(options.connection.client_of(http::parse_server_url(*options.url)),
                              options.settings);
  Screen screen(options.no_color.empty() && options.terminal != "dumb");
  if (interactive) {
    screen.aside(
        fmt::format("{}. Ctrl-C stops a reply, /clear starts afresh, /exit or Ctrl-D leaves.\n",
                    session.model()));
  }
  while (const std::optional<std::string> input = editor ? editor->read() : read_piped_line()) {
    const std::string message(trimmed(*input));
    if (message == "/exit" || message == "/quit") return;
    try {
      if (message == "/clear") {
        session.clear();
      } else if (!message.empty()) {
        take_turn(session, message, screen);
      }
    } catch (const Error& error) {
      if (!interactive) throw;
      screen.end_reply();
      report(error);
    }
  }
}

}  // namespace

CommandBody chat_command(FlagTable& flags) {
  auto& options = flags.keep<ChatOptions>();
  client::ChatSettings& settings = options.settings;
  flags.section("Server");
  flags.text("url=URL", options.url, "the server to talk to").bare();
  client::declare_client_flags(flags, options.connection, options.url);
  flags.section("Replies");
  flags.text("system=TEXT", settings.system, "a system message");
  flags.real("temperature=T", settings.temperature, 0, 100, "the sampling temperature; 0 is greedy")
      .by_default("the model's");
  flags.integer("max-tokens=N", settings.max_tokens, 1, INT32_MAX, "the most tokens in a reply")
      .by_default("no limit");
  flags
      .mapped("thinking=MODE", settings.thinking, {{"on", true}, {"off", false}},
              "whether to reason first, for a model that can do either")
      .by_default("the model's");
  flags.text("NO_COLOR", options.no_color, "any value stops the dimming of reasoning and figures");
  flags.text("TERM", options.terminal, "dumb stops all escape codes");
  return [&] { run_chat(options); };
}

}  // namespace shoal
