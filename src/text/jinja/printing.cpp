#include "text/jinja/printing.h"

#include <fmt/printf.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace shoal::jinja {
namespace {

using enum Value::Type;

// fmt, like Python, prints the shortest digits and switches to an exponent at 1e-5 and 1e16.
std::string float_repr(double value) {
  const std::string text = fmt::format("{}", value);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

// Appends a backslash and a letter if `character` is one of `escaped`.
bool append_short_escape(std::string& out, char32_t character, std::u32string_view escaped,
                         std::string_view letters) {
  const size_t index = escaped.find(character);
  if (index != std::u32string_view::npos) out += {'\\', letters[index]};
  return index != std::u32string_view::npos;
}

std::string string_repr(std::string_view text) {
  const bool use_double =
      text.find('\'') != std::string::npos && text.find('"') == std::string::npos;
  const char quote = use_double ? '"' : '\'';
  std::string out(1, quote);
  for (const uint32_t c : decode(text)) {
    if (append_short_escape(out, c, use_double ? U"\\\n\r\t" : U"\\\n\r\t'", "\\nrt'")) continue;
    if (is_printable(c)) {
      append_character(out, c);
    } else {
      out += c < 0x100     ? fmt::format("\\x{:02x}", c)
             : c < 0x10000 ? fmt::format("\\u{:04x}", c)
                           : fmt::format("\\U{:08x}", c);
    }
  }
  return out + quote;
}

class JsonWriter {
 public:
  explicit JsonWriter(const JsonStyle& style) : style_(style) {}

  std::string finish() { return std::move(out_); }

  void write(const Value& value, int depth) {
    if (value.is_string()) {
      write_string(value.string());
    } else if (value.has_items()) {
      write_list("[]", value.items(), depth, [&](const Value& item) { write(item, depth + 1); });
    } else if (value.is(kDict)) {
      write_dict(value.entries(), depth);
    } else {
      out_ += scalar(value);
    }
  }

 private:
  static std::string scalar(const Value& value) {
    if (value.is_none()) return "null";
    if (value.is(kBool)) return value.truthy() ? "true" : "false";
    if (!value.is_number()) value.throw_expected("a value that JSON can hold");
    if (std::isnan(value.number())) return "NaN";
    if (std::isinf(value.number())) return value.number() > 0 ? "Infinity" : "-Infinity";
    return to_repr(value);
  }

  void write_string(std::string_view text) {
    out_ += '"';
    for (const uint32_t c : decode(text)) {
      if (append_short_escape(out_, c, U"\"\\\n\r\t\b\f", "\"\\nrtbf")) continue;
      if (c >= 0x20 && (c < 0x7F || !style_.ensure_ascii)) {
        append_character(out_, c);
      } else if (c < 0x10000) {
        out_ += fmt::format("\\u{:04x}", c);
      } else {
        out_ += fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (c >> 10), 0xDC00 + (c & 0x3FF));
      }
    }
    out_ += '"';
  }

  void write_dict(Entries entries, int depth) {
    if (style_.sort_keys) {
      std::ranges::stable_sort(entries,
                               [](auto& a, auto& b) { return compare("<", a.first, b.first); });
    }
    write_list("{}", entries, depth, [&](const auto& entry) {
      write_string(entry.first.is_string() ? entry.first.string() : scalar(entry.first));
      out_ += style_.key_separator;
      write(entry.second, depth + 1);
    });
  }

  template <typename List, typename Write>
  void write_list(const char* brackets, const List& list, int depth, const Write& write_item) {
    out_ += brackets[0];
    for (const auto& item : list) {
      if (&item != list.data()) out_ += style_.item_separator;
      break_line(depth + 1);
      write_item(item);
      check_value_bytes(std::ssize(out_));
    }
    if (!list.empty()) break_line(depth);
    out_ += brackets[1];
  }

  void break_line(int depth) {
    if (!style_.indent) return;
    check_value_bytes(Integer{depth} * std::ssize(*style_.indent));
    out_ += '\n';
    for (int level = 0; level < depth; ++level) out_ += *style_.indent;
  }

  const JsonStyle& style_;
  std::string out_;
};

// Hands one field to fmt, whose specifications follow Python's and C's.
template <typename Format>
std::string format_field(const std::string& field, const Format& format) {
  size_t digits = 0;
  for (const char c : field) {
    digits = c >= '0' && c <= '9' ? digits + 1 : 0;
    if (digits > 6) throw invalid(fmt::format("the format field {} is too wide", field));
  }
  try {
    return format();
  } catch (const fmt::format_error& error) {
    throw invalid(fmt::format("the format field {} is not supported: {}", field, error.what()));
  }
}

// Cuts and pads by `size`, "width.precision". Python counts characters, where fmt counts columns.
std::string fit(std::string_view text, std::string_view size, char alignment, char fill = ' ') {
  size_t width = 0;
  size_t precision = text.size();
  const char* end = size.data() + size.size();
  const char* next = std::from_chars(size.data(), size.data() + size.size(), width).ptr;
  if (next != end && *next == '.') next = std::from_chars(next + 1, end, precision).ptr;
  if (next != end || (fill & 0x80) != 0) throw fmt::format_error("it does not apply to a string");
  const std::u32string kept = decode(text).substr(0, precision);
  const size_t padding = width - std::min(width, kept.size());
  const size_t before = alignment == '>' ? padding : alignment == '^' ? padding / 2 : 0;
  return std::string(before, fill) + encode(kept) + std::string(padding - before, fill);
}

// `specification` is an optional fill and alignment, then the size.
std::string fit_by_specification(std::string_view text, std::string_view specification) {
  if (specification.ends_with('s')) specification.remove_suffix(1);
  const size_t align = specification.substr(0, 2).find_last_of("<>^");
  if (align == std::string::npos) return fit(text, specification, '<');
  return fit(text, specification.substr(align + 1), specification[align],
             align == 1 ? specification[0] : ' ');
}

std::string percent_field(const std::string& field, const Value& value) {
  return format_field(field, [&] {
    const char conversion = field.back();
    if (conversion == 's' || conversion == 'r') {
      const std::string text = conversion == 's' ? to_text(value) : to_repr(value);
      const size_t first = field[1] == '-' ? 2 : 1;
      return fit(text, field.substr(first, field.size() - first - 1), first == 2 ? '<' : '>');
    }
    if (std::string_view("dioxX").find(conversion) == std::string::npos) {
      return fmt::sprintf(field, value.number());
    }
    return fmt::sprintf(
        field, value.is(kFloat) ? std::llround(std::trunc(value.number())) : value.index());
  });
}

// `field` is "name!conversion:specification", each part optional.
std::string brace_field(std::string_view field, const Arguments& arguments, size_t& next_index) {
  const size_t colon = std::min(field.find(':'), field.size());
  const std::string_view name = field.substr(0, std::min(field.find('!'), colon));
  size_t index = name.empty() ? next_index++ : arguments.positional.size();
  if (name.find_first_not_of("0123456789") == std::string::npos) {
    std::from_chars(name.data(), name.data() + name.size(), index);
  }
  Value value = arguments.required(index, name);
  if (name.size() < colon)
    value = field.substr(name.size(), 2) == "!r" ? to_repr(value) : to_text(value);
  if (colon == field.size()) return to_text(value);
  const std::string format = fmt::format("{{{}}}", field.substr(colon));
  return format_field(format, [&] {
    if (value.is_string()) return fit_by_specification(value.string(), field.substr(colon + 1));
    if (field.ends_with('c')) throw fmt::format_error("it makes a character from a number");
    const bool as_float = value.is(kFloat) || field.find_last_of("efg") == field.size() - 1;
    return as_float ? fmt::format(fmt::runtime(format), value.number())
                    : fmt::format(fmt::runtime(format), value.integer());
  });
}

}  // namespace

std::string to_text(const Value& value) {
  if (value.is_string()) return value.string();
  return value.is_defined() ? to_repr(value) : "";
}

std::string to_repr(const Value& value) {
  if (value.is_string()) return string_repr(value.string());
  if (value.is(kBool)) return value.truthy() ? "True" : "False";
  if (value.is(kInteger)) return fmt::format("{}", value.integer());
  if (value.is(kFloat)) return float_repr(value.number());
  std::string parts;
  const auto add = [&](const std::string& part) { parts += (parts.empty() ? "" : ", ") + part; };
  if (value.is(kDict)) {
    for (const auto& [key, item] : value.entries()) add(to_repr(key) + ": " + to_repr(item));
    return "{" + parts + "}";
  }
  if (!value.has_items()) return std::string(value.type_name());
  for (const Value& item : value.items()) add(to_repr(item));
  if (!value.is(kTuple)) return "[" + parts + "]";
  return "(" + parts + (length(value) == 1 ? ",)" : ")");
}

Value to_markup(const Value& value) {
  if (value.is(kMarkup)) return value;
  constexpr std::pair<const char*, const char*> kEntities[] = {
      {"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}};
  std::string text = to_text(value);
  for (const auto& [character, entity] : kEntities) text = replace(text, character, entity, -1);
  return {std::move(text), kMarkup};
}

std::string to_json(const Value& value, const JsonStyle& style) {
  JsonWriter writer(style);
  writer.write(value, 0);
  return writer.finish();
}

std::string percent_format(std::string_view format, const Value& values) {
  const Arguments arguments{values.is(kTuple) ? values.items() : Items{values}};
  std::string out;
  size_t used = 0;
  for (size_t begin = 0; (begin = format.find('%')) != std::string::npos;) {
    const size_t last = format.find_first_not_of("0123456789.+- #", begin + 1);
    if (last == std::string::npos || format.find_first_of("%srdioxXefg", last) != last) {
      throw invalid("a % format field is not supported");
    }
    const std::string field(format.substr(begin, last + 1 - begin));
    out += format.substr(0, begin);
    out += field == "%%" ? "%" : percent_field(field, arguments.required(used++, field));
    check_value_bytes(std::ssize(out));
    format.remove_prefix(last + 1);
  }
  if (used < arguments.positional.size()) throw invalid("a % format has too many arguments");
  return out.append(format);
}

std::string brace_format(std::string_view format, const Arguments& arguments) {
  std::string out;
  size_t next_index = 0;
  for (size_t begin = 0; (begin = format.find_first_of("{}")) != std::string::npos;) {
    out += format.substr(0, begin);
    format.remove_prefix(begin);
    const bool doubled = format.size() > 1 && format[1] == format[0];
    const size_t last = doubled ? 1 : format.find('}');
    if (last == 0 || last == std::string::npos) throw invalid("a format has an unmatched brace");
    out += doubled ? std::string(1, format[0])
                   : brace_field(format.substr(1, last - 1), arguments, next_index);
    check_value_bytes(std::ssize(out));
    format.remove_prefix(last + 1);
  }
  return out.append(format);
}

}  // namespace shoal::jinja
