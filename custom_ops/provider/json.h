// A JSON reader for plans. Values are checked once and then read in place, so a plan of any
// content needs no more memory than the fields that are asked for.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace onnxopt {

class Json {
 public:
  static constexpr int kMaxDepth = 32;

  // Checks `text`, which must outlive every value read from it.
  static Json parse(std::string_view text);

  // Each throws if the value is of another kind.
  Json operator[](const char* key) const;
  std::optional<Json> find(const char* key) const;  // for a key that may be absent
  std::vector<Json> items() const;
  bool boolean() const;
  int64_t integer() const;
  std::string string() const;

  // The key under which the value, or the list that holds it, was found.
  const char* field() const { return field_; }

 private:
  Json(std::string_view text, const char* field) : text_(text), field_(field) {}

  [[noreturn]] void expected(const char* kind) const;

  std::string_view text_;
  const char* field_;
};

}  // namespace onnxopt
