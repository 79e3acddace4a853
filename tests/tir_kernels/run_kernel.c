/* Calls a TVM kernel without TVM: run_kernel (FILE CODE BITS RANK DIM...)... The last file is rewritten. */
#include <stdio.h>
#include <stdlib.h>
#include <tvm/ffi/c_api.h>

typedef struct { void* barrier; int tasks; } Group;
static int launch(int (*task)(int, Group*, void*), void* closure, int n) { return task(0, &(Group){0, 1}, closure); }
static void* take(int type, int device, uint64_t bytes, int code, int bits) { return aligned_alloc(64, bytes + 64); }
static int give(int type, int device, void* data) { return free(data), 0; }
void *__TVMBackendParallelLaunch = launch, *__TVMBackendAllocWorkspace = take, *__TVMBackendFreeWorkspace = give;
void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) {
  while (count--) fputs(*parts++, stderr);
}
int __tvm_ffi_main(void*, TVMFFIAny*, int32_t, TVMFFIAny*);

int main(int argc, char** argv) {
  static DLTensor tensors[16];
  static TVMFFIAny args[16], result;
  static int64_t shapes[16][8], strides[16][8];
  int count = 0;
  size_t bytes = 0;
  FILE* file = NULL;
  for (char** word = argv + 1; *word; count++) {
    DLTensor* tensor = &tensors[count];
    file = fopen(word[0], "r+b");
    *tensor = (DLTensor){.device = {kDLCPU}, .dtype = {atoi(word[1]), atoi(word[2]), 1}, .ndim = atoi(word[3]),
                         .shape = shapes[count], .strides = strides[count]};
    int64_t size = 1;
    for (int axis = tensor->ndim; axis--; size *= shapes[count][axis])
      shapes[count][axis] = atoi(word[4 + axis]), strides[count][axis] = size;
    bytes = size * tensor->dtype.bits / 8;
    if (fread(tensor->data = take(0, 0, bytes, 0, 0), 1, bytes, file) != bytes) return 2;
    args[count] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = tensor};
    word += 4 + tensor->ndim;
  }
  if (__tvm_ffi_main(NULL, args, count, &result)) return 1;
  rewind(file);
  return fwrite(tensors[count - 1].data, 1, bytes, file) != bytes;
}
