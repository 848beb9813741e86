#pragma once

// The bytes of control messages. A struct travels as its fields, so a new field needs no code here.
// Numbers are little-endian, and a list is its length and then its items.

#include <algorithm>
#include <array>
#include <boost/pfr/core.hpp>
#include <cstring>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/error.h"
#include "base/ids.h"

namespace shoal::wire {

template <class T>
concept Scalar = std::is_arithmetic_v<T> || std::is_enum_v<T> || std::is_same_v<T, TokenRef>;
template <class T>
concept Plain = Scalar<T> && !std::is_same_v<T, bool>;
template <class T>
concept Struct = std::is_aggregate_v<T> && !requires { std::tuple_size<T>::value; };

class Writer {
 public:
  std::string bytes;

  template <Scalar T>
  void put(T value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
  }
  template <Struct T>
  void put(const T& value) {
    boost::pfr::for_each_field(value, [this](const auto& field) { this->put(field); });
  }
  void put(const std::string& text) {
    put(uint64_t{text.size()});
    bytes += text;
  }
  template <class T>
  void put(const std::vector<T>& items) {
    put(uint64_t{items.size()});
    if constexpr (Plain<T>) {
      bytes.append(reinterpret_cast<const char*>(items.data()), items.size() * sizeof(T));
    } else {
      for (const T& item : items) put(item);
    }
  }
  template <class T, size_t Count>
  void put(const std::array<T, Count>& items) {
    for (const T& item : items) put(item);
  }
  template <class Key, class Value>
  void put(const std::map<Key, Value>& items) {
    put(uint64_t{items.size()});
    for (const auto& [key, value] : items) {
      put(key);
      put(value);
    }
  }
  template <class T>
  void put(const std::optional<T>& value) {
    put(value.has_value());
    if (value) put(*value);
  }
  template <class T>
  void put(const std::shared_ptr<const T>& value) {
    put(value != nullptr);
    if (value) put(*value);
  }
  template <class... T>
  void put(const std::variant<T...>& value) {
    put(static_cast<uint8_t>(value.index()));
    std::visit([this](const auto& held) { this->put(held); }, value);
  }
  template <class T>
  void put(const std::shared_future<T>& /*travels_later*/) {}
};

// Trusts no length: what it builds grows only with the bytes that it has read.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <class T>
  T next() {
    T value{};
    get(value);
    return value;
  }
  void expect_end() const { require(rest_.empty(), "bytes after its end"); }

 private:
  static void require(bool holds, const char* flaw) {
    if (!holds) throw failure(fmt::format("a control message has {}", flaw));
  }
  std::string_view take(uint64_t count) {
    require(count <= rest_.size(), "too few bytes");
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }
  uint64_t length() {
    const auto count = next<uint64_t>();
    require(count <= rest_.size(), "a list longer than itself");
    return count;
  }

  template <Scalar T>
  void get(T& value) {
    std::memcpy(static_cast<void*>(&value), take(sizeof(value)).data(), sizeof(value));
  }
  void get(bool& value) {
    const auto byte = next<uint8_t>();
    require(byte <= 1, "a flag that is neither on nor off");
    value = byte == 1;
  }
  template <Struct T>
  void get(T& value) {
    boost::pfr::for_each_field(value, [this](auto& field) { this->get(field); });
  }
  void get(std::string& text) { text = take(length()); }
  template <class T>
  void get(std::vector<T>& items) {
    items.clear();
    if constexpr (Plain<T>) {
      const std::string_view bytes = take(length() * sizeof(T));
      items.resize(bytes.size() / sizeof(T));
      std::ranges::copy(bytes, reinterpret_cast<char*>(items.data()));
    } else {
      for (uint64_t left = length(); left > 0; --left) items.push_back(next<T>());
    }
  }
  template <class T, size_t Count>
  void get(std::array<T, Count>& items) {
    for (T& item : items) get(item);
  }
  template <class Key, class Value>
  void get(std::map<Key, Value>& items) {
    for (uint64_t left = length(); left > 0; --left) get(items[next<Key>()]);
  }
  template <class T>
  void get(std::optional<T>& value) {
    value = next<bool>() ? std::optional(next<T>()) : std::nullopt;
  }
  template <class T>
  void get(std::shared_ptr<const T>& value) {
    if (next<bool>()) value = std::make_shared<const T>(next<T>());
  }
  template <class... T>
  void get(std::variant<T...>& value) {
    const auto index = next<uint8_t>();
    require(index < sizeof...(T), "an unknown type");
    int at = 0;
    ((at++ == index ? void(value = next<T>()) : void()), ...);
  }
  template <class T>
  void get(std::shared_future<T>& /*travels_later*/) {}

  std::string_view rest_;
};

template <class T>
std::string encode(const T& value) {
  Writer writer;
  writer.put(value);
  return std::move(writer.bytes);
}

// Throws an Error unless `bytes` are exactly one T.
template <class T>
T decode(std::string_view bytes) {
  Reader reader(bytes);
  T value = reader.next<T>();
  reader.expect_end();
  return value;
}

}  // namespace shoal::wire
