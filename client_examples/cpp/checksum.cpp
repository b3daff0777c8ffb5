// The checksum of device memory at an odd address, whole and in two pieces.
#include "example.hpp"

using namespace example;

static ckpy_checksum_result checksum(const uint8_t* data, size_t bytes, uint64_t start_word) {
  size_t workspace_size = 0;
  check(ckpy_checksum_workspace_size(bytes, &workspace_size));
  const Buffer workspace(workspace_size), result(sizeof(ckpy_checksum_result));
  check(ckpy_checksum(data, bytes, start_word, result.address(), workspace.address(),
                      workspace_size, nullptr));
  return result.read<ckpy_checksum_result>()[0];  // the copy waits for the stream
}

static uint32_t little_endian(const uint8_t* bytes) {
  return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | uint32_t(bytes[3]) << 24;
}

int main() {
  constexpr size_t offset = 3, size = 4'000'001, cut = 1'000'000;  // cut at a multiple of 4
  std::vector<uint8_t> bytes(offset + size);
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(generator());
  const Buffer memory(bytes);
  const uint8_t* data = static_cast<const uint8_t*>(memory.address()) + offset;

  const ckpy_checksum_result whole = checksum(data, size, 0);
  const uint32_t pieces =
      checksum(data, cut, 0).checksum + checksum(data + cut, size - cut, cut / 4).checksum;
  std::printf("checksum %08x, from two pieces %08x, last value %08x\n", whole.checksum, pieces,
              whole.last_val);

  uint32_t expected = 0;
  for (uint32_t i = 0; i < size / 4; ++i)
    expected += little_endian(&bytes[offset + 4 * i]) * (i + 1);
  const bool correct = whole.checksum == expected && pieces == expected &&
                       whole.last_val == little_endian(&bytes[offset + size - 4]);
  std::printf("checksum is %s\n", correct ? "correct" : "WRONG");
  return correct ? EXIT_SUCCESS : EXIT_FAILURE;
}
