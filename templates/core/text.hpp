// Text in a fixed buffer: <string> would double the time that the core takes to compile.
#pragma once

#include <ckpy/ckpy.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

namespace ckpy {

// What does not fit is cut off.
class Text {
 public:
  __attribute__((format(printf, 2, 3))) Text& add(const char* format, ...) {
    va_list values;
    va_start(values, format);
    add_list(format, values);
    va_end(values);
    return *this;
  }

  void add_list(const char* format, va_list values) {
    const size_t used = strlen(characters_);
    vsnprintf(characters_ + used, sizeof(characters_) - used, format, values);
  }

  const char* c_str() const { return characters_; }

 private:
  char characters_[640] = "";
};

}  // namespace ckpy
