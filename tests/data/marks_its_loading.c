/* A library of custom operators that has none, and leaves a file when onnxruntime registers it. */
#include <stdio.h>

void *RegisterCustomOps(void *options, const void *api) {
  fclose(fopen("registered", "w"));
  return NULL;
}
