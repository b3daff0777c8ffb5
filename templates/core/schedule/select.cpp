#include "core/schedule/select.hpp"

#include "core/generated.hpp"
#include "core/problem/groups.hpp"

namespace ckpy {

static ckpy_problem moments_of_channels(const ckpy_problem& problem) {
  ckpy_problem moments{&operation_of(CKPY_MOMENTS)};
  moments.tensors[CKPY_MEAN] = moments.tensors[CKPY_VAR] = problem.channel_tensor();
  moments.tensors[CKPY_X] = problem.x();
  moments.tensors[CKPY_VALID] = problem.tensors[CKPY_VALID];
  moments.axis_count = 0;
  for (int axis = 0; axis < problem.x().rank; ++axis) {
    if (!(problem.kept_axes() >> axis & 1)) moments.axes[moments.axis_count++] = axis;
  }
  return moments;
}

static const Prices* prices_of(const ckpy_device& device) {
  // A virtual machine often leaves the generation out of a CPU's name. A core's own cache tells it.
  Text cpu;
  cpu.add("%ldK %s", device.unit_cache_bytes >> 10, device.name);
  const char* model = kPlatform == Platform::kCpu ? cpu.c_str() : device.architecture;
  const PriceTable* table = kPriceTables;
  while (strncmp(model, table->model, strlen(table->model)) != 0) ++table;
  return table->prices;
}

Recipe::Recipe(const ckpy_problem& given, const ckpy_device& device) {
  ckpy_problem problem = given;
  const Prices* prices = problem.prices ? problem.prices : prices_of(device);
  if (problem.operation->recomputes_statistics && !problem.has(CKPY_MEAN)) {
    const bool has_groups = problem.operation->family.has_groups;
    ckpy_problem moments = has_groups ? moments_of_groups(problem) : moments_of_channels(problem);
    moments.alignment = problem.alignment;
    const Tensor& mean = moments.tensors[CKPY_MEAN];
    problem.tensors[CKPY_MEAN] = problem.tensors[CKPY_VAR] = mean;
    statistics.work = fold(moments);
    statistics.work.prices = prices;
    choose_default(statistics, device);
    statistic_bytes = round_up<size_t>(mean.elements() * mean.item_bytes(), 128);
  }
  main.work = fold(problem);
  main.work.prices = prices;
  memcpy(main.work.ways, problem.ways, sizeof(problem.ways));
  if (main.work.is_padded) {
    const Args& args = main.work.args;
    const bool may_fold = kPlatform != Platform::kCpu && args.form.channels % 8 != 0;
    position_bytes =
        round_up<size_t>(may_fold * straddlers_at(args.count) + args.count + kSparePositions, 128);
  }
}

size_t Recipe::cell_sum_bytes(const Schedule& chosen) const {
  const Groups& groups = main.work.args.groups;
  if (!groups.sums_samples) return 0;
  const int64_t samples = kPlatform == Platform::kCpu ? groups.samples : chosen.gpu.summed_samples;
  return round_up<size_t>(2 * samples * groups.channels * larger(main.work.item_bytes, 4), 128);
}

size_t Recipe::workspace_size(const Schedule& chosen) const {
  return cell_sum_bytes(chosen) + position_bytes + 2 * statistic_bytes +
         larger(chosen.workspace_size, statistics.schedule.workspace_size);
}

Schedule assess(const Work& work, const InstanceSpec& spec, const ckpy_device& device) {
  if (!work.writes_nothing())
    return (work.family.normalizes_rows ? schedule_rows : schedule)(work, spec, device);
  Schedule nothing;
  nothing.explanation.add("nothing to write");
  return nothing;
}

std::vector<KnownInstance> instances_for(const Work& work) {
  std::vector<KnownInstance> known = instances_of(work.kernel);
  if (strcmp(work.kernel, work.general_kernel) == 0) return known;
  if (!*work.general_kernel && !is_loaded_whole(work.kernel)) demand_module(work.kernel);
  for (KnownInstance general : instances_of(work.general_kernel)) known.push_back(general);
  return known;
}

bool may_pick(const Work& work, KnownInstance instance, const Schedule& offer) {
  const bool stands_in = strcmp(instance.spec->kernel, work.kernel) != 0;
  return instance.is_offered && !offer.refusal && offer.may_be_default &&
         !(stands_in && is_loaded_whole(work.kernel));
}

void choose_default(Step& step, const ckpy_device& device) {
  for (KnownInstance instance : instances_for(step.work)) {
    const InstanceSpec& spec = *instance.spec;
    const Schedule offer = assess(step.work, spec, device);
    if (!may_pick(step.work, instance, offer)) continue;
    if (step.spec && offer.seconds >= step.schedule.seconds) continue;
    step.spec = &spec;
    step.schedule = offer;
  }
  if (!step.spec) {
    fail(CKPY_INSTANCE_REFUSED, "no instance of %s can run this problem on %s", step.work.kernel,
         device.name);
  }
}

void choose_named(Step& step, const char* name, const ckpy_device& device) {
  const InstanceCode* code = find_code(name);
  step.spec = code ? &code->spec : nullptr;
  for (int index = 0; index < kCatalogSize && !step.spec; ++index) {
    if (strcmp(kCatalog[index].name, name) == 0) step.spec = &kCatalog[index];
  }
  if (!step.spec) {
    fail(CKPY_UNKNOWN_INSTANCE, "instance '%.200s' is not in this library; list those of %s", name,
         step.work.kernel);
  }
  if (strcmp(step.spec->kernel, step.work.kernel) != 0 &&
      strcmp(step.spec->kernel, step.work.general_kernel) != 0) {
    fail(CKPY_INSTANCE_REFUSED, "instance %s is for another kernel; this problem needs one of %s",
         name, step.work.kernel);
  }
  step.schedule = assess(step.work, *step.spec, device);
  if (step.schedule.refusal) {
    fail(CKPY_INSTANCE_REFUSED, "instance %s refuses this problem: %s", name,
         step.schedule.refusal);
  }
}

}  // namespace ckpy
