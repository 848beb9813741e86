#include "text/tokenizer/word_ends.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "text/tokenizer/unicode.h"

namespace shoal {
namespace {

constexpr std::array<std::string_view, 5> kFollowers{" ", "\n", ",", "，", "。"};
constexpr uint32_t kAllFollowers = (1U << kFollowers.size()) - 1;
constexpr size_t kBytesBetweenTries = 16;  // So trying costs less than encoding does.

bool is_among(char character, std::string_view characters) {
  return characters.find(character) != std::string_view::npos;
}

}  // namespace

// Finds what may follow each atom, as in Glushkov's construction. It errs towards too much, and
// throws an Error for syntax that it does not know.
class WordEnds::PatternReader {
 public:
  explicit PatternReader(std::string_view source) : rest_(source) {}

  std::vector<Atom> read() {
    const Part whole = alternatives(false);
    require(rest_.empty() && !whole.may_be_empty);
    // Folding lets several letters match one character, which no single atom would show.
    for (const size_t atom : folded_) require(atoms_[atom].followers == 0);
    return std::move(atoms_);
  }

 private:
  struct Part {
    bool may_be_empty = false;
    Followers first = 0;       // Those that it may read before it has taken anything.
    std::vector<size_t> last;  // The atoms that may end it.
  };

  static void require(bool holds) {
    if (!holds) throw invalid("the pattern's syntax is not known");
  }

  bool take(std::string_view prefix) {
    const bool found = rest_.starts_with(prefix);
    if (found) rest_.remove_prefix(prefix.size());
    return found;
  }

  std::string_view take_braces() {
    const size_t end = rest_.find('}');
    require(rest_.starts_with('{') && end != std::string_view::npos);
    return std::exchange(rest_, rest_.substr(end + 1)).substr(1, end - 1);
  }

  void join(const Part& before, const Part& after) {
    for (const size_t atom : before.last) atoms_[atom].followers |= after.first;
  }

  Part alternatives(bool folds) {
    Part all;
    do {
      const Part one = sequence(folds);
      all.may_be_empty |= one.may_be_empty;
      all.first |= one.first;
      all.last.insert(all.last.end(), one.last.begin(), one.last.end());
    } while (take("|"));
    return all;
  }

  Part sequence(bool folds) {
    Part all{.may_be_empty = true};
    while (!rest_.empty() && !is_among(rest_[0], "|)")) {
      const Part next = quantified(item(folds));
      join(all, next);
      if (all.may_be_empty) all.first |= next.first;
      if (!next.may_be_empty) all.last.clear();
      all.last.insert(all.last.end(), next.last.begin(), next.last.end());
      all.may_be_empty &= next.may_be_empty;
    }
    return all;
  }

  Part quantified(Part part) {
    while (!rest_.empty() && is_among(rest_[0], "?*+{")) {
      if (rest_[0] != '?') join(part, part);
      if (rest_[0] == '{') {
        const std::string_view counts = take_braces();
        require(!counts.empty() && counts != "," && std::ranges::count(counts, ',') <= 1 &&
                counts.find_first_not_of("0123456789,") == std::string_view::npos);
        part.may_be_empty |=
            is_among(counts[0], "0,") || counts.find(",0") != std::string_view::npos;
      } else {
        part.may_be_empty |= rest_[0] != '+';
        rest_.remove_prefix(1);
      }
    }
    return part;
  }

  Part item(bool folds) {
    Part assertion{.may_be_empty = true, .first = kAllFollowers};
    if (take("$")) return assertion;
    if (take("(?!") || take("(?=")) {
      skip_atom();
      require(!folds && take(")"));
      return assertion;
    }
    const bool begins_folding = take("(?i:");
    if (!begins_folding && !take("(?:") && !take("(")) return atom(folds);
    Part group = alternatives(folds || begins_folding);
    require(take(")"));
    return group;
  }

  Part atom(bool folds) {
    std::string_view source = rest_;
    skip_atom();
    source.remove_suffix(rest_.size());
    if (folds) {
      require(source.size() == 1);
      folded_.push_back(atoms_.size());
    }
    Part part{.last = {atoms_.size()}};
    atoms_.push_back({Regex(source, Regex::Syntax::kTokenizers)});
    for (size_t i = 0; i < kFollowers.size(); ++i) {
      if (atoms_.back().pattern.search(kFollowers[i], 0)) part.first |= 1U << i;
    }
    return part;
  }

  void skip_atom() {
    require(!rest_.empty() && !is_among(rest_[0], "^$|()?*+{"));
    skip_class_member();
  }

  void skip_class_member() {
    require(!rest_.empty());
    if (take("\\p") || take("\\P") || take("\\x")) {
      require(take_braces().find_first_of(" \n") == std::string_view::npos);
    } else if (take("\\")) {
      require(!rest_.empty() && is_among(rest_[0], R"(sSdDwWrnt!"#$%&'()*+,-./:;=?@[\]^_{|}~)"));
      rest_.remove_prefix(1);
    } else if (take("[")) {
      take("^");
      require(!rest_.starts_with(']'));
      while (!take("]")) skip_class_member();
    } else {
      size_t length = 0;
      next_character(rest_, length);
      rest_.remove_prefix(length);
    }
  }

  std::string_view rest_;
  std::vector<Atom> atoms_;
  std::vector<size_t> folded_;
};

WordEnds::WordEnds(const std::vector<Split>& splits, bool adds_space,
                   const std::optional<Split>& last_split) {
  const auto add = [&](const Split& split) { return add_stage(split, false); };
  if (std::ranges::all_of(splits, add) && last_split) add_stage(*last_split, adds_space);
}

bool WordEnds::add_stage(const Split& split, bool follows_added_space) {
  using enum Split::Behavior;
  if (split.pattern.syntax() != Regex::Syntax::kTokenizers ||
      (split.behavior != kIsolated && split.behavior != kRemoved)) {
    return false;
  }
  try {
    std::vector<Atom> atoms = PatternReader(split.pattern.source()).read();
    stages_.push_back({split.pattern, std::move(atoms), follows_added_space});
    return true;
  } catch (const Error&) {
    return false;
  }
}

bool WordEnds::ends_word(std::string_view character, size_t follower) const {
  const auto reads_on = [&](const Atom& atom) {
    return (atom.followers >> follower & 1) != 0 && atom.pattern.search(character, 0);
  };
  for (const Stage& stage : stages_) {
    if (stage.follows_added_space && kFollowers[follower] != " ") return false;
    if (std::ranges::any_of(stage.atoms, reads_on)) return false;
    // Then a match begins at the character, unless an earlier one has taken it.
    if (stage.pattern.search(character, 0)) return true;
  }
  return false;
}

size_t WordEnds::find(std::string_view text, size_t from) const {
  for (size_t place = from; !stages_.empty() && place < text.size(); ++place) {
    const auto* follower = std::ranges::find_if(
        kFollowers, [&](std::string_view each) { return text.substr(place).starts_with(each); });
    if (follower == kFollowers.end()) continue;
    size_t begin = place;
    previous_character(text, begin);
    if (ends_word(text.substr(begin, place - begin), follower - kFollowers.begin())) return place;
    place += kBytesBetweenTries;
  }
  return std::string_view::npos;
}

}  // namespace shoal
