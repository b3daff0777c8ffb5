// The emulated device: small, so that small tests reach every path.
#pragma once

namespace ckpy::emulator {

constexpr int kUnits = 4;
constexpr int kThreadsPerUnit = 2048;
constexpr int kSharedBytesPerUnit = 228 * 1024;
constexpr int kSharedBytesPerBlock = 227 * 1024;

}  // namespace ckpy::emulator
