#include "sim/cann/hccl/json.h"

#include <algorithm>

#include "sim/cann/failure.h"

namespace npu::sim::hccl {
namespace {

class JsonParser {
 public:
  explicit JsonParser(std::string_view source) : source_(source) {}

  Json document() {
    Json result = value(0);
    skip_blanks();
    require(position_ == source_.size());
    return result;
  }

 private:
  static constexpr int kDeepest = 32;

  Json value(int depth) {
    require(depth < kDeepest);
    Json result;
    if (take('{')) {
      result.children = children('}', depth);
    } else if (take('[')) {
      result.children = children(']', depth);
    } else if (take('"')) {
      result.scalar = rest_of_string();
      result.is_string = true;
    } else {
      result.scalar = bare_word();
    }
    return result;
  }

  std::vector<Json> children(char closing, int depth) {
    std::vector<Json> found;
    while (!take(closing)) {
      require(found.empty() || take(','));
      std::string key;
      if (closing == '}') {
        require(take('"'));
        key = rest_of_string();
        require(take(':'));
      }
      found.push_back(value(depth + 1));
      found.back().key = key;
    }
    return found;
  }

  std::string rest_of_string() {
    const size_t start = position_;
    while (position_ < source_.size() && source_[position_] != '"') {
      position_ += source_[position_] == '\\' ? 2 : 1;
    }
    require(position_ < source_.size());
    return std::string(source_.substr(start, position_++ - start));
  }

  std::string bare_word() {
    const size_t end = std::min(source_.find_first_of(",]} \t\r\n", position_), source_.size());
    const std::string_view word = source_.substr(position_, end - position_);
    const bool is_number = !word.empty() && word.find_first_not_of("+-.0123456789Ee") == word.npos;
    require(is_number || word == "true" || word == "false" || word == "null");
    position_ = end;
    return std::string(word);
  }

  // Consumes the next character that is not blank, if it is the expected one.
  bool take(char expected) {
    skip_blanks();
    const bool found = position_ < source_.size() && source_[position_] == expected;
    position_ += found ? 1 : 0;
    return found;
  }

  void skip_blanks() {
    position_ = std::min(source_.find_first_not_of(" \t\r\n", position_), source_.size());
  }

  void require(bool condition) const {
    if (!condition) {
      fail(kHcclBadParameter, "it is not JSON at byte ", position_);
    }
  }

  std::string_view source_;
  size_t position_ = 0;
};

}  // namespace

Json Json::parse(std::string_view source) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  source.remove_prefix(source.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
  return JsonParser(source).document();
}

const Json* Json::find(std::string_view name) const {
  const auto found = std::ranges::find(children, name, &Json::key);
  return found == children.end() ? nullptr : &*found;
}

const Json& Json::at(std::string_view name) const {
  const Json* member = find(name);
  if (member == nullptr) {
    fail(kHcclBadParameter, "it lacks a \"", name, "\"");
  }
  return *member;
}

}  // namespace npu::sim::hccl
