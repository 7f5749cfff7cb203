#pragma once

#include <cmath>
#include <set>

#include "examples/common/json_file.h"

namespace examples {

/// A JSON object that notes which of its fields were asked for, so that none is passed over by accident.
class JsonFields {
 public:
  using json = nlohmann::json;

  /// `name` begins each error. The object must outlive this.
  JsonFields(std::string name, const json& object) : name_(std::move(name)), object_(object) {
    require(object.is_object(), name_ + " must be a JSON object");
  }

  const std::string& name() const { return name_; }

  /// Null if it is absent.
  const json& operator[](const std::string& key) {
    static const json kAbsent;
    known_.insert(key);
    return object_.contains(key) ? object_.at(key) : kAbsent;
  }

  template <class T>
  T value(const std::string& key, const T& if_absent) {
    return (*this)[key].is_null() ? if_absent : object_.at(key).get<T>();
  }

  double positive(const std::string& key) {
    const json& found = (*this)[key];
    check(found.is_number() && found > 0, key);
    return found;
  }

  /// A positive whole number.
  std::int64_t size(const std::string& key) {
    const double found = positive(key);
    check(found <= INT32_MAX && found == std::trunc(found), key);
    return static_cast<std::int64_t>(found);
  }
  std::int64_t size(const std::string& key, std::int64_t if_absent) {
    return (*this)[key].is_null() ? if_absent : size(key);
  }

  /// Refuses any other value than the usual one, which an absent key has.
  void expect(const std::string& key, const json& usual) {
    known_.insert(key);
    require(object_.value(key, usual) == usual, name_ + ": " + key + " must be " + usual.dump());
  }

  /// Refuses the field's value, unless the condition holds.
  void check(bool holds, const std::string& key) {
    if (!holds) throw std::runtime_error(name_ + ": " + key + " = " + (*this)[key].dump() + " is not supported");
  }

  /// For fields that change no result. A name may begin or end with *, which stands for any letters.
  void ignore(std::initializer_list<std::string_view> names) {
    for (const auto& [key, found] : object_.items()) {
      for (const std::string_view name : names) {
        if (key == name || (name.starts_with('*') && key.ends_with(name.substr(1))) ||
            (name.ends_with('*') && key.starts_with(name.substr(0, name.size() - 1))))
          known_.insert(key);
      }
    }
  }

  /// Refuses any field that was not asked for, unless it is null.
  void refuse_the_rest() const {
    for (const auto& [key, found] : object_.items()) {
      if (!found.is_null() && !known_.contains(key))
        throw std::runtime_error(name_ + ": " + key + " is not supported; if it changes no result, delete it");
    }
  }

 private:
  std::string name_;
  const json& object_;
  std::set<std::string> known_;
};

}  // namespace examples
