#include "apps/chat/line_editor.h"

#include <poll.h>
#include <termios.h>
#include <unistd.h>

#include <array>
#include <clocale>
#include <cstdlib>
#include <filesystem>

#include "base/error.h"
#include "base/trim.h"

namespace shoal::client {
namespace {

constexpr int kHistoryMessages = 1000;
constexpr int kPasteMilliseconds = 20;
constexpr const char* kMarkPastes = "\x1b[?2004h";
constexpr const char* kStopMarkingPastes = "\x1b[?2004l";
constexpr std::wstring_view kPasteEnd = L"\x1b[201~";

// Only libedit's own ed-newline moves the cursor below a message. No terminal sends this key.
constexpr const char* kSendKey = "\x1b[999~";

bool more_input_follows() {
  pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
  return poll(&input, 1, kPasteMilliseconds) > 0 && input.revents == POLLIN;
}

// The functions that keys are bound to.

unsigned char take_marked_paste(EditLine* editor, wint_t /*key*/) {
  std::wstring text;
  for (wchar_t c = 0, last = 0; !text.ends_with(kPasteEnd); last = c) {
    if (el_wgetc(editor, &c) != 1) return CC_EOF;
    if (c != L'\0' && (c != L'\n' || last != L'\r')) text += c == L'\r' ? L'\n' : c;
  }
  text.resize(text.size() - kPasteEnd.size());
  el_winsertstr(editor, text.c_str());
  return CC_REFRESH;
}

unsigned char break_line(EditLine* editor, wint_t /*key*/) {
  el_winsertstr(editor, L"\n");
  return CC_REFRESH;
}

// Where a terminal does not mark pastes, their line breaks are known by what follows at once.
unsigned char send_unless_pasted(EditLine* editor, wint_t key) {
  std::array<wchar_t, 2> next{};
  if (key == L'\r' && more_input_follows() && el_wgetc(editor, next.data()) == 1 &&
      next[0] != L'\n') {
    el_wpush(editor, next.data());
  } else if (!more_input_follows()) {
    el_push(editor, kSendKey);
    return CC_NORM;
  }
  return break_line(editor, key);
}

unsigned char discard_or_leave(EditLine* editor, wint_t /*key*/) {
  const LineInfoW& line = *el_wline(editor);
  const auto length = static_cast<int>(line.lastchar - line.buffer);
  if (length == 0) return CC_EOF;
  el_cursor(editor, length);
  el_deletestr(editor, length);
  return CC_REFRESH;
}

void bind_keys(EditLine* editor) {
  el_set(editor, EL_EDITOR, "emacs");
  el_set(editor, EL_ADDFN, "paste", "", take_marked_paste);
  el_set(editor, EL_ADDFN, "break-line", "", break_line);
  el_set(editor, EL_ADDFN, "send", "", send_unless_pasted);
  el_set(editor, EL_ADDFN, "discard", "", discard_or_leave);
  for (const auto& [key, function] : {std::pair("\x1b[200~", "paste"),
                                      {"\x1b\r", "break-line"},
                                      {"\r", "send"},
                                      {"\n", "send"},
                                      {kSendKey, "ed-newline"},
                                      {"^C", "discard"},
                                      {"\t", "ed-insert"},
                                      {"^R", "em-inc-search-prev"},
                                      {"^W", "ed-delete-prev-word"},
                                      {"\x1b[1~", "ed-move-to-beg"},
                                      {"\x1b[4~", "ed-move-to-end"},
                                      {"\x1b[3~", "ed-delete-next-char"},
                                      {"\x1b[1;5C", "em-next-word"},
                                      {"\x1b[1;5D", "ed-prev-word"}}) {
    el_set(editor, EL_BIND, key, function, nullptr);
  }
}

// CR, LF and Ctrl-C come as they are. libedit puts the modes back once it has a message.
void enter_raw_mode(EditLine* editor) {
  el_set(editor, EL_PREP_TERM, 1);
  termios modes{};
  tcgetattr(STDIN_FILENO, &modes);
  if ((modes.c_lflag & ICANON) != 0) return;  // It has declined to edit, as it does in Emacs.
  modes.c_iflag &= ~(ICRNL | INLCR);
  modes.c_cc[VINTR] = _POSIX_VDISABLE;
  tcsetattr(STDIN_FILENO, TCSANOW, &modes);
}

}  // namespace

// NOLINTBEGIN(concurrency-mt-unsafe): there is no other thread yet.
LineEditor::LineEditor(bool is_dumb) : is_dumb_(is_dumb) {
  if (std::setlocale(LC_CTYPE, "C.UTF-8") == nullptr) std::setlocale(LC_CTYPE, "");
  // A package has only these two descriptions, and its ncurses cannot read the machine's. Today's
  // terminals all know the few of xterm's codes that libedit uses.
  const auto package = std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  setenv("TERMINFO", (package / "share/terminfo").c_str(), 1);
  setenv("TERM", is_dumb ? "dumb" : "xterm", 1);
  if (isatty(STDERR_FILENO) == 0) {
    const char* name = ttyname(STDIN_FILENO);
    if (name != nullptr) opened_.reset(std::fopen(name, "we"));
    if (opened_) screen_ = opened_.get();
  }
  history_.reset(history_init());
  editor_.reset(el_init("shoal", stdin, screen_, screen_));
  if (!history_ || !editor_) throw failure("the line editor could not start");
  HistEvent event{};
  history(history_.get(), &event, H_SETSIZE, kHistoryMessages);
  history(history_.get(), &event, H_SETUNIQUE, 1);
  el_set(editor_.get(), EL_HIST, history, history_.get());
  el_set(editor_.get(), EL_PROMPT, +[](EditLine* /*editor*/) { return "> "; });
  el_set(editor_.get(), EL_SIGNAL, 1);
  bind_keys(editor_.get());
}
// NOLINTEND(concurrency-mt-unsafe)

std::optional<std::string> LineEditor::read() {
  enter_raw_mode(editor_.get());  // Before the prompt, so that no key comes too early.
  fmt::print(screen_, "{}\n", is_dumb_ ? "" : kMarkPastes);
  int length = 0;
  const char* line = el_gets(editor_.get(), &length);
  fmt::print(screen_, "{}{}", is_dumb_ ? "" : kStopMarkingPastes, line == nullptr ? "\n" : "");
  std::fflush(screen_);
  if (line == nullptr) return std::nullopt;
  std::string message(trimmed(line));
  HistEvent event{};
  if (!message.empty()) history(history_.get(), &event, H_ENTER, message.c_str());
  return message;
}

}  // namespace shoal::client
