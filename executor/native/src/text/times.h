// Parses dates and times. Reference: executor/data/features/plan/times.py.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/text_tokens.h"

namespace slotgraph {

enum class TimePart { kMinute, kHour, kWeekday, kWeekend, kDay, kMonth, kYear };

class TimeReader {
 public:
  explicit TimeReader(std::string_view text) : text_(text) {}

  // Reads an ISO date, with an optional time and UTC offset.
  bool ReadIso() {
    const char mark = text_.size() > 4 ? text_[4] : 0;
    if ((mark != '-' && mark != '/') || !(Digits(4, &year_) && Skip(mark) && OneOrTwoDigits(&month_) && Skip(mark) && OneOrTwoDigits(&day_))) return false;
    if (text_.empty()) return IsValid();
    if (!((Skip('T') || Skip(' ')) && OneOrTwoDigits(&hour_) && Skip(':') && Digits(2, &minute_))) return false;
    if (Skip(':') && !(Digits(2, &second_) && (!Skip('.') || Fraction()))) return false;
    if (text_.empty()) return IsValid();
    Skip(' ');
    has_offset_ = true;
    if (text_ == "Z" || text_ == "UTC") return IsValid();
    const int sign = Skip('-') ? -1 : Skip('+');
    int hours, minutes = 0;
    if (!sign || !Digits(2, &hours) || (!text_.empty() && !(Skip(':'), Digits(2, &minutes)))) return false;
    offset_ = sign * (3600 * hours + 60 * minutes);
    return text_.empty() && hours < 20 && minutes < 60 && IsValid();
  }

  // Reads a time by a pattern, as Python's strptime does.
  bool ReadPattern(std::string_view pattern) {
    if (!Matches(pattern) || !text_.empty()) return false;
    if (is_on_dial_) hour_ = hour_ % 12 + 12 * is_afternoon_;
    if (!IsValid()) return false;
    if (day_of_year_) month_ = 1, day_ = day_of_year_;
    return true;
  }

  int64_t seconds() const { return 86400 * DaysBefore(year_, month_, day_) + 3600 * hour_ + 60 * minute_ + second_ - offset_; }
  int nanoseconds() const { return nanoseconds_; }
  bool has_offset() const { return has_offset_; }
  bool is_padded() const { return is_padded_; }

  // Returns the days from 1970 to this date. Years start in March here, which puts the leap day last.
  static int64_t DaysBefore(int64_t year, int month, int day) {
    year -= month <= 2;
    return 365 * year + year / 4 - year / 100 + year / 400 + (153 * ((month + 9) % 12) + 2) / 5 + day - 719469;
  }

 private:
  bool Skip(char c) { return !text_.empty() && text_[0] == c && (text_.remove_prefix(1), true); }

  bool Digits(size_t count, int* value) {
    *value = 0;
    for (; count && !text_.empty() && IsDigit(text_[0]); --count, text_.remove_prefix(1)) *value = 10 * *value + (text_[0] - '0');
    return count == 0;
  }

  bool OneOrTwoDigits(int* value) {
    const size_t size = text_.size();
    is_padded_ &= Digits(2, value);
    return text_.size() < size;
  }

  bool Fraction() {
    const size_t size = text_.size();
    Digits(9, &nanoseconds_);
    for (size_t digits = size - text_.size(); digits < 9; ++digits) nanoseconds_ *= 10;
    return text_.size() < size;
  }

  static bool IsBlank(char c) { return c == ' ' || (c >= '\t' && c <= '\r'); }
  static char Small(char c) { return c >= 'A' && c <= 'Z' ? c + 32 : c; }

  // Matches the start of the text. A number takes fewer digits if the rest of the pattern needs them.
  bool Matches(std::string_view pattern) {
    for (; !pattern.empty() && pattern[0] != '%'; pattern.remove_prefix(1)) {
      if (text_.empty() || (IsBlank(pattern[0]) ? !IsBlank(text_[0]) : Small(pattern[0]) != Small(text_[0]))) return false;
      text_.remove_prefix(1);
      while (IsBlank(pattern[0]) && !text_.empty() && IsBlank(text_[0])) text_.remove_prefix(1);
      while (IsBlank(pattern[0]) && pattern.size() > 1 && IsBlank(pattern[1])) pattern.remove_prefix(1);
    }
    if (pattern.size() < 2) return pattern.empty();
    const std::string_view rest = pattern.substr(2);
    const auto number = [&](int* value, size_t fewest, size_t most, int low, int high, auto finish) {
      for (const std::string_view start = text_; most >= fewest; --most, text_ = start) {
        if (Digits(most, value) && low <= *value && *value <= high && Matches(rest)) return finish(most), true;
      }
      return false;
    };
    const auto plain = [&](int* value, size_t most, int low, int high) { return number(value, 1, most, low, high, [](size_t) {}); };
    const auto name = [&](int* value, std::initializer_list<std::string_view> names, size_t letters = 9) {
      *value = 0;
      for (std::string_view each : names) {
        ++*value, each = each.substr(0, letters);
        if (IsWord(text_.substr(0, each.size()), each)) return text_.remove_prefix(each.size()), Matches(rest);
      }
      return false;
    };
    int other;
    switch (const char directive = pattern[1]) {
      case 'Y': return number(&year_, 4, 4, 0, 9999, [](size_t) {});
      case 'y': return number(&year_, 2, 2, 0, 99, [&](size_t) { year_ += year_ < 69 ? 2000 : 1900; });
      case 'm': return plain(&month_, 2, 1, 12);
      case 'd': return Skip(' ') ? plain(&day_, 1, 1, 9) : plain(&day_, 2, 1, 31);
      case 'j': return plain(&day_of_year_, 3, 1, 366);
      case 'H': return plain(&hour_, 2, 0, 23);
      case 'I': return is_on_dial_ = true, plain(&hour_, 2, 1, 12);
      case 'M': return plain(&minute_, 2, 0, 59);
      case 'S': return plain(&second_, 2, 0, 61);
      case 'f': return number(&nanoseconds_, 1, 6, 0, 999999, [&](size_t digits) { for (; digits < 9; ++digits) nanoseconds_ *= 10; });
      case 'p': return name(&other, {"am", "pm"}) && (is_afternoon_ = other == 2, true);
      case 'Z': return name(&other, {"utc", "gmt"});
      case 'z': return Offset() && Matches(rest);
      case '%': return Skip('%') && Matches(rest);
      case 'a':
      case 'A': return name(&other, {"monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"}, directive == 'a' ? 3 : 9);
      case 'b':
      case 'B':
        return name(&month_, {"january", "february", "march", "april", "may", "june", "july", "august", "september", "october", "november", "december"},
                    directive == 'b' ? 3 : 9);
      default: return false;
    }
  }

  bool Offset() {
    has_offset_ = true, offset_ = 0;
    if (Skip('Z')) return true;
    const int sign = Skip('-') ? -1 : Skip('+');
    int hours, minutes;
    if (!sign || !Digits(2, &hours) || !(Skip(':'), Digits(2, &minutes))) return false;
    offset_ = sign * (3600 * hours + 60 * minutes);
    return hours < 24 && minutes < 60;
  }

  bool IsValid() const {
    if (year_ < 1 || month_ < 1 || month_ > 12 || day_ < 1 || hour_ > 23 || minute_ > 59 || second_ > 59) return false;
    return DaysBefore(year_, month_, day_) < DaysBefore(year_ + month_ / 12, month_ % 12 + 1, 1);
  }

  std::string_view text_;
  int year_ = 1900, month_ = 1, day_ = 1, hour_ = 0, minute_ = 0, second_ = 0, nanoseconds_ = 0, offset_ = 0, day_of_year_ = 0;
  bool has_offset_ = false, is_padded_ = true, is_on_dial_ = false, is_afternoon_ = false;
};

// Writes the canonical spelling of a date or a time of day. Returns false for any other text.
inline bool SpellTime(std::string_view text, std::string* spelt) {
  if (text.size() < 10) return false;
  if (TimeReader time(text); time.ReadIso() && time.is_padded()) {
    *spelt = '@' + std::to_string(time.seconds()) + '.' + std::to_string(time.nanoseconds());
    return true;
  }
  for (size_t at = 0; at < text.size(); ++at) {
    if (at == 2 || at == 5 ? text[at] != ':' : at == 8 ? text[at] != '.' : !IsDigit(text[at])) return false;
  }
  text = text.substr(0, text.find_last_not_of('0') + 1);
  *spelt = text.substr(0, text.size() - (text.back() == '.'));
  return true;
}

struct Moment {
  double seconds = NAN;  // since 1970
  bool is_local = false;
  std::optional<__int128> nanoseconds;  // since 1970, unless they are too many
};

// Returns a decimal number times 10 to the power `shift`, rounded down, unless that is too large.
inline std::optional<__int128> ExactNanoseconds(std::string_view text, int shift) {
  const size_t mark = std::min(text.find_first_of("eE"), text.size()), point = std::min(text.find('.'), mark);
  if (mark < text.size()) shift += std::atoi(std::string(text.substr(mark + 1)).c_str());
  int64_t whole_digits = std::count_if(text.begin(), text.begin() + point, IsDigit) + shift;
  __int128 total = 0;
  bool has_rest = false;
  for (size_t at = 0; at < mark || whole_digits > 0; ++at) {
    const char digit = at < mark ? text[at] : '0';
    if (!IsDigit(digit)) continue;
    whole_digits-- > 0 ? total = 10 * total + (digit - '0') : has_rest |= digit != '0';
    if (total >> 120) return {};
  }
  return text[0] == '-' ? -total - has_rest : total;
}

// Restores the leading zero that a time such as YYMMDDHH loses as a number, and drops the point that it may gain.
// Returns false if it has another number of digits.
inline bool RestoreDigits(std::string_view pattern, std::string* text) {
  size_t width = pattern.size();
  for (size_t at = 0; at < pattern.size(); at += 2) {
    if (pattern[at] != '%' || pattern.find_first_of("YymdHMS", at) != at + 1) return true;
    width += 2 * (pattern[at + 1] == 'Y');
  }
  const size_t digits = std::min(text->find_first_not_of("0123456789"), text->size());
  if (!digits || (digits < text->size() && ((*text)[digits] != '.' || text->find_first_not_of('0', digits + 1) != text->npos))) return true;
  text->resize(digits);
  text->insert(0, digits < width, '0');
  return text->size() == width;
}

// Reads a time. `format` is a unit such as "ms", "order", a strptime pattern, or empty.
inline bool ReadTime(std::string_view text, std::string_view format, Moment* moment) {
  const bool is_order = format == "order";
  const double stated = format == "s" || is_order ? 1 : format == "ms" ? 1e3 : format == "us" ? 1e6 : format == "ns" ? 1e9 : 0;
  const bool has_pattern = !format.empty() && !stated;
  std::string restored(has_pattern ? text : "");
  TimeReader time(text);
  const bool matches = has_pattern && RestoreDigits(format, &restored) && (time = TimeReader(restored)).ReadPattern(format);
  if (matches || (time = TimeReader(text)).ReadIso()) {
    *moment = {time.seconds() + time.nanoseconds() / 1e9, !time.has_offset(), __int128{1000000000} * time.seconds() + time.nanoseconds()};
    return true;
  }
  double unit = stated, number;
  if (has_pattern || !ReadReal(text, &number)) return false;
  for (const double each : {1.0, 1e3, 1e6, 1e9}) unit = !stated && 1e8 * each <= number && number < 4.1e9 * each ? each : unit;
  if (!unit) return false;
  const std::string_view digits = IsWord(text, "true") ? "1" : IsWord(text, "false") ? "0" : text;
  *moment = {number / unit, false, ExactNanoseconds(digits, unit == 1 ? 9 : unit == 1e3 ? 6 : unit == 1e6 ? 3 : 0)};
  return is_order || (moment->seconds > -6e10 && moment->seconds < 2.5e11);
}

// A time zone, as its offsets from UTC and the times at which they change. The reference's `zone_table` makes it.
struct Zone {
  std::vector<double> changes, offsets;

  double Local(double seconds) const {
    constexpr double kCycle = 146097 * 86400.0, kTableEnd = 16725225600;  // 400 years, and the year 2500
    const double listed = seconds < kTableEnd ? seconds : kTableEnd - kCycle + std::fmod(seconds - kTableEnd, kCycle);
    return seconds + offsets[std::upper_bound(changes.begin(), changes.end(), listed) - changes.begin()];
  }
};

inline uint64_t PartOf(double seconds, TimePart part) {
  seconds = std::fmin(std::fmax(seconds, -62135596800.0), 253402300799.0);  // the years 1 to 9999
  const auto days = static_cast<int64_t>(std::floor(std::floor(seconds) / 86400));
  const int64_t of_day = static_cast<int64_t>(std::floor(seconds)) - 86400 * days, weekday = (days % 7 + 10) % 7;
  if (part == TimePart::kMinute || part == TimePart::kHour) return part == TimePart::kHour ? of_day / 3600 : of_day / 60 % 60;
  if (part == TimePart::kWeekday || part == TimePart::kWeekend) return part == TimePart::kWeekday ? weekday : weekday >= 5;
  int64_t year = 1972 + static_cast<int64_t>(days / 365.2425);
  int month = 12;
  while (TimeReader::DaysBefore(year, 1, 1) > days) --year;
  while (TimeReader::DaysBefore(year, month, 1) > days) --month;
  return part == TimePart::kYear ? year : part == TimePart::kMonth ? month : days - TimeReader::DaysBefore(year, month, 1) + 1;
}

}  // namespace slotgraph
