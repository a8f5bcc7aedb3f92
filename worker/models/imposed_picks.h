// Reads a reference's picks, for --impose-picks: a safetensors file in which layer L may have
// `layers.L.expert_ids`, I32 [positions][expert_picks], and `layers.L.index_picks`, I32
// [positions][entry_picks], where -1 is no entry. Other tensors are passed over.
#pragma once

#include "worker/models/model.h"

// *picks has the model's layer_count entries, whose arrays are on the device.
shoal_status imposed_picks_read(const char *path, const model *target, device *dev,
                                imposed_picks **picks);

// Takes NULL picks.
void imposed_picks_release(imposed_picks *picks, const model *target, device *dev);
