// Failures are exceptions inside the core, and statuses at its edge.
#pragma once

#include <new>

#include "common/launch.hpp"
#include "core/text.hpp"

namespace ckpy {

struct Error {
  ckpy_status status;
};

inline thread_local Text last_error;

[[noreturn]] __attribute__((format(printf, 2, 3))) inline void fail(ckpy_status status,
                                                                    const char* format, ...) {
  Text message;
  va_list values;
  va_start(values, format);
  message.add_list(format, values);
  va_end(values);
  last_error = message;
  throw Error{status};
}

// A macro, so that the message's arguments cost nothing while the condition holds.
#define CKPY_REQUIRE(condition, ...) \
  ((condition) ? void() : ::ckpy::fail(CKPY_INVALID_ARGUMENT, __VA_ARGS__))

template <class T>
T& required(T* pointer, const char* name) {
  CKPY_REQUIRE(pointer != nullptr, "%s is a null pointer", name);
  return *pointer;
}

inline void check_device(Failure failure, const char* action) {
  if (failure) fail(CKPY_DEVICE_ERROR, "could not %s: %s", action, failure);
}

template <class Body>
ckpy_status guarded(Body body) noexcept {
  try {
    body();
    return CKPY_SUCCESS;
  } catch (const Error& error) {
    return error.status;
  } catch (const std::bad_alloc&) {
    last_error = Text().add("the host is out of memory");
    return CKPY_OUT_OF_MEMORY;
  } catch (...) {
    last_error = Text().add("an unexpected C++ exception");
    return CKPY_INTERNAL_ERROR;
  }
}

}  // namespace ckpy
