// Parses dates and times. Rarer spellings are left to the reference, executor/data/features/plan/times.py.
#pragma once

#include <charconv>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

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

  // Reads a time by a strptime pattern. Every field must have its full width.
  bool ReadPattern(std::string_view pattern) {
    for (size_t at = 0; at < pattern.size(); ++at) {
      if (!(pattern[at] != '%' ? Skip(pattern[at]) : ++at < pattern.size() && Field(pattern[at]))) return false;
    }
    return text_.empty() && IsValid();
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

  bool Field(char directive) {
    switch (directive) {
      case 'Y': return Digits(4, &year_);
      case 'y': return Digits(2, &year_) && (year_ += year_ < 69 ? 2000 : 1900);
      case 'm': return Digits(2, &month_);
      case 'd': return Digits(2, &day_);
      case 'H': return Digits(2, &hour_);
      case 'M': return Digits(2, &minute_);
      case 'S': return Digits(2, &second_);
      default: return false;
    }
  }

  bool IsValid() const {
    if (year_ < 1 || month_ < 1 || month_ > 12 || day_ < 1 || hour_ > 23 || minute_ > 59 || second_ > 59) return false;
    return DaysBefore(year_, month_, day_) < DaysBefore(year_ + month_ / 12, month_ % 12 + 1, 1);
  }

  std::string_view text_;
  int year_ = 1900, month_ = 1, day_ = 1, hour_ = 0, minute_ = 0, second_ = 0, nanoseconds_ = 0, offset_ = 0;
  bool has_offset_ = false, is_padded_ = true;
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
  std::optional<__int128> nanoseconds;  // since 1970, unless the time is a number with a rare spelling
};

// Reads a number of units, each of `scale` nanoseconds, without rounding it.
inline std::optional<__int128> ExactNanoseconds(std::string_view text, int64_t scale) {
  const bool negative = text[0] == '-';
  const char* const end = text.data() + text.size();
  uint64_t whole;
  auto [at, error] = std::from_chars(text.data() + negative, end, whole);
  if (error != std::errc() || (at != end && (negative || *at++ != '.'))) return {};
  __int128 total = static_cast<__int128>(whole) * scale;
  for (; at != end; ++at) {
    if (!IsDigit(*at)) return {};
    total += (*at - '0') * (scale /= 10);
  }
  return negative ? -total : total;
}

// Reads a time. `format` is a unit such as "ms", "order", a strptime pattern, or empty.
inline bool ReadTime(std::string_view text, std::string_view format, Moment* moment) {
  const bool is_order = format == "order";
  const double stated = format == "s" || is_order ? 1 : format == "ms" ? 1e3 : format == "us" ? 1e6 : format == "ns" ? 1e9 : 0;
  const bool has_pattern = !format.empty() && !stated;
  TimeReader time(text);
  if (has_pattern ? time.ReadPattern(format) : time.ReadIso()) {
    *moment = {time.seconds() + time.nanoseconds() / 1e9, !time.has_offset(), __int128{1000000000} * time.seconds() + time.nanoseconds()};
  } else {
    double unit = stated, number;
    if (has_pattern || !ReadReal(text, &number)) return false;
    for (const double each : {1.0, 1e3, 1e6, 1e9}) unit = !stated && 1e8 * each <= number && number < 4.1e9 * each ? each : unit;
    if (!unit) return false;
    *moment = {number / unit, false, ExactNanoseconds(text, static_cast<int64_t>(1e9 / unit))};
  }
  return is_order || (moment->seconds > -6e10 && moment->seconds < 2.5e11);
}

inline uint64_t PartOf(double seconds, TimePart part) {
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
