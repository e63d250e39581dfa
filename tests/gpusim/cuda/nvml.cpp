// What NVML says of the GPUs' health. The faults are files in the folder GPUSIM_HEALTH, which README.md lists.
// NVML's header is not in torch's wheels, so its numbers and structures are repeated here.
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <string>

#include "sim.h"

namespace nvml {

enum Result { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, TIMEOUT = 10, GPU_IS_LOST = 15 };
constexpr unsigned long long XID_EVENT = 8;
constexpr unsigned POLL_MS = 50;

using Device = intptr_t;                    // the GPU's number, plus 1
using EventSet = std::map<Device, size_t>;  // by device: how many of its Xids are past
struct Event { Device device; unsigned long long type, data; unsigned gpu_instance, compute_instance; };
struct PciInfo { char old_text[16]; unsigned domain, bus, device, device_id, subsystem_id; char text[32]; };
struct Utilization { unsigned gpu, memory; };

std::string path(Device device, const char* fault) {
  const char* folder = getenv("GPUSIM_HEALTH");
  return folder ? std::string(folder) + "/" + std::to_string(device - 1) + "." + fault : "";
}

std::vector<unsigned long long> numbers(Device device, const char* fault) {
  std::vector<unsigned long long> found;
  std::ifstream file(path(device, fault));
  for (unsigned long long each; file >> each;) found.push_back(each);
  return found;
}

unsigned long long number(Device device, const char* fault, unsigned long long otherwise) {
  auto found = numbers(device, fault);
  return found.empty() ? otherwise : found.back();
}

// Every call about a device begins here.
int enter(Device device) {
  while (access(path(device, "hang").c_str(), F_OK) == 0) {
    signal(SIGTERM, SIG_IGN);  // as near as a library comes to a wait in the kernel that no signal ends
    usleep(POLL_MS * 1000);
  }
  return number(device, "error", OK);
}

}  // namespace nvml

extern "C" {

int nvmlInitWithFlags(unsigned) { return nvml::OK; }

int nvmlDeviceGetHandleByUUID(const char* uuid, nvml::Device* out) {
  nvml::Device found = 0;
  for (int gpu = 0; gpu < sim::gpu_count(); gpu++) {
    // As documented, the search fails if any GPU is lost.
    if (nvml::number(gpu + 1, "error", nvml::OK) == nvml::GPU_IS_LOST) return nvml::GPU_IS_LOST;
    char own[48];
    snprintf(own, sizeof own, "GPU-67707573-696d-2073-7461-6e642d696e%02x", gpu);  // as in devices.cpp
    if (!strcmp(own, uuid)) found = gpu + 1;
  }
  return found ? (*out = found, nvml::OK) : nvml::NOT_FOUND;
}

int nvmlDeviceGetPciInfo_v3(nvml::Device device, nvml::PciInfo* out) {
  *out = {};
  out->bus = device - 1;
  snprintf(out->text, sizeof out->text, "00000000:%02X:00.0", out->bus);
  return nvml::enter(device);
}

int nvmlDeviceGetTotalEccErrors(nvml::Device device, int, int, unsigned long long* out) {
  if (int error = nvml::enter(device)) return error;
  auto counts = nvml::numbers(device, "ecc");
  return counts.empty() ? nvml::NOT_SUPPORTED : (*out = counts.back(), nvml::OK);
}

int nvmlDeviceGetCurrentClocksThrottleReasons(nvml::Device device, unsigned long long* out) {
  return *out = nvml::number(device, "throttle", 0), nvml::enter(device);
}

int nvmlDeviceGetUtilizationRates(nvml::Device device, nvml::Utilization* out) {
  return *out = {unsigned(nvml::number(device, "use", 100)), 0}, nvml::enter(device);
}

int nvmlEventSetCreate(nvml::EventSet** out) { return *out = new nvml::EventSet, nvml::OK; }

int nvmlDeviceRegisterEvents(nvml::Device device, unsigned long long types, nvml::EventSet* set) {
  if (int error = nvml::enter(device)) return error;
  if (types != nvml::XID_EVENT) return nvml::NOT_SUPPORTED;
  (*set)[device] = nvml::numbers(device, "xid").size();
  return nvml::OK;
}

int nvmlEventSetWait_v2(nvml::EventSet* set, nvml::Event* out, unsigned timeout_ms) {
  if (!getenv("GPUSIM_HEALTH")) return usleep(timeout_ms * 1000), nvml::TIMEOUT;
  for (auto& [device, past] : *set) std::ofstream(nvml::path(device, "heard"));
  for (unsigned waited_ms = 0; waited_ms <= timeout_ms; waited_ms += nvml::POLL_MS) {
    for (auto& [device, past] : *set) {
      auto xids = nvml::numbers(device, "xid");
      if (past < xids.size()) return *out = {device, nvml::XID_EVENT, xids[past++], ~0u, ~0u}, nvml::OK;
    }
    usleep(nvml::POLL_MS * 1000);
  }
  return nvml::TIMEOUT;
}

}  // extern "C"
