// Parses a line of Vowpal Wabbit's text, token by token. Reference: executor/data/formats/vowpal_wabbit.py.
#pragma once

#include <algorithm>
#include <charconv>
#include <deque>
#include <optional>
#include <string>

#include "text/text_lines.h"
#include "text/text_tokens.h"

namespace slotgraph {

class VowpalWabbitLine {
 public:
  // `scaled` keeps the text of the values that a namespace's scale has changed, and the numbers of unnamed features.
  VowpalWabbitLine(std::vector<Entry>& entries, std::deque<std::string>& scaled) : entries_(entries), scaled_(scaled) {}

  bool has_features() const { return !space_.empty(); }

  // Takes the line's next token. A bar may stand anywhere in it, and starts a namespace.
  bool Add(std::string_view token) {
    size_t bar = token.find('|');
    const std::string_view before = token.substr(0, bar);
    if (!before.empty() && !(has_features() ? AddFeature(before) : AddField(before))) return false;
    if (bar != token.npos && !has_features() && !EndHeader(!before.empty())) return false;
    while (bar != token.npos) {
      const size_t next = token.find('|', bar + 1);
      if (!StartNamespace(token.substr(bar, next - bar))) return false;
      bar = next;
    }
    return true;
  }

 private:
  bool AddField(std::string_view field) {
    if (count_ == 4) return false;
    fields_[count_++] = field;
    return true;
  }

  bool EndHeader(bool touches_bar) {
    if (count_ && (touches_bar || fields_[count_ - 1][0] == '\'')) {
      const std::string_view tag = fields_[--count_];
      entries_.push_back({"tag", tag.substr(tag[0] == '\''), {}});
    }
    if (count_) entries_.push_back({"label", fields_[0], {}});
    entries_.push_back({"weight", count_ > 1 ? fields_[1] : "1", {}});
    if (count_ < 3) return true;
    entries_.push_back({"base score", fields_[2], {}});
    double base;
    return count_ == 3 && ReadReal(fields_[2], &base);
  }

  bool StartNamespace(std::string_view heading) {
    const size_t colon = heading.find(':');
    space_ = heading.substr(0, colon);
    scale_.reset();
    unnamed_ = 0;
    return colon == heading.npos || ReadReal(heading.substr(colon + 1), &scale_.emplace());
  }

  static bool IsMeantAsNumber(std::string_view value) {
    if (std::string_view("-+.0123456789").find(value[0]) != value.npos) return true;
    for (const std::string_view word : {"nan", "inf", "infinity", "true", "false"}) {
      const auto same_letter = [](char lower, char any) { return lower == (any | 0x20); };
      if (std::equal(word.begin(), word.end(), value.begin(), value.end(), same_letter)) return true;
    }
    return false;
  }

  bool AddFeature(std::string_view token) {
    const size_t colon = token.find(':');
    std::string_view value = colon == token.npos ? "1" : token.substr(colon + 1);
    if (value.empty()) return false;
    if (!IsMeantAsNumber(value)) {
      entries_.push_back({space_, token, "1"});
      return true;
    }
    double number = 1;
    if (colon != token.npos && !ReadReal(value, &number)) return false;
    if (scale_) {
      char text[32];
      value = scaled_.emplace_back(text, std::to_chars(text, text + sizeof text, *scale_ * number, std::chars_format::general, 17).ptr);
    }
    const std::string_view name = colon ? token.substr(0, colon) : std::string_view(scaled_.emplace_back(std::to_string(unnamed_++)));
    entries_.push_back({space_, name, value});
    return true;
  }

  std::vector<Entry>& entries_;
  std::deque<std::string>& scaled_;
  std::string_view fields_[4], space_;
  size_t count_ = 0, unnamed_ = 0;
  std::optional<double> scale_;
};

}  // namespace slotgraph
