#pragma once

#include "server/dialects/common/fields.h"
#include "server/generation/generation_request.h"

namespace shoal::api {

inline constexpr int64_t kMaxMessages = 65536;
inline constexpr int64_t kMaxParts = 4096;  // Or calls, of one message.

// A client cannot take a result out of its history, so a 400 for one would end its session.
inline constexpr const char* kMediaPlaceholder = "[Left out: this model reads only text.]";

// Starts the reasoning that a reply hands to its client in an opaque field, to get it back later.
inline constexpr std::string_view kCarriedReasoning = "shoal.1:";
// Nothing for another server's.
std::optional<std::string> carried_reasoning(const Field& opaque);

void append_part(std::string& text, const char* separator, const std::string& part);

// Makes a template's messages from an API's blocks or items. What a later request adds comes out
// after what an earlier one had, so the prefix cache holds. Each `from` names a part for errors.
class Transcript {
 public:
  Transcript(const Service& service, Conversation& chat) : service_(service), chat_(chat) {}

  void instruction(const Field& from, const std::string& text);
  void user_text(const Field& from, const std::string& text);
  void reasoning(const Field& from, const std::string& text);
  // Unless it `goes_on` from the text before it, it starts a paragraph.
  void answer(const Field& from, const std::string& text, bool goes_on = false);
  void call(const Field& from, const std::string& id, const std::string& name,
            std::string arguments);
  void result(const Field& from, const std::string& id, std::string text);

  bool ends_with(std::string_view role) const;
  bool has_answers() const { return has_answers_; }  // If so, its start may be in the cache.

 private:
  Json& start(const Field& from, const char* role);
  Json& extend(const Field& from, const char* role);
  static void append(Json& text, const char* separator, const std::string& part);

  const Service& service_;
  Conversation& chat_;
  bool has_answers_ = false;
};

}  // namespace shoal::api
