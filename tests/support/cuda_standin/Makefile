# Builds the stand-in into OUT, for the CUDA 13 build of torch that PYTHON has.
# The headers come from torch's own requirements, and from cuda-toolkit[crt,cccl].
SITE := $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('platlib'))")
CXXFLAGS := -std=c++20 -O2 -Wall -Werror -fPIC -Icsrc \
	-isystem $(SITE)/nvidia/cu13/include -isystem $(SITE)/nvidia/cu13/include/cccl \
	-isystem $(SITE)/nvidia/nccl/include
OBJECTS := $(patsubst csrc/%.cpp,$(OUT)/objects/%.o,$(wildcard csrc/*/*.cpp))
PACKAGE := run cuda_standin.py cuda_standin-0.dist-info/METADATA \
	cuda_standin-0.dist-info/entry_points.txt

.PHONY: all
all: $(addprefix $(OUT)/,liboperators.so libcuda.so.1 libnvidia-ml.so.1 $(PACKAGE))

$(OUT)/libstandin.so: $(OBJECTS)
	$(CXX) -shared -Wl,-Bsymbolic -o $@ $^

$(OUT)/libcuda.so.1 $(OUT)/libnvidia-ml.so.1: | $(OUT)/libstandin.so
	ln -sf libstandin.so $@

$(OUT)/liboperators.so: csrc/operators.cpp csrc/standin.h
	mkdir -p $(@D) && $(CXX) $(CXXFLAGS) -O1 -DNDEBUG -isystem $(SITE)/torch/include -shared \
		-o $@ $< -L$(SITE)/torch/lib -lc10 -lc10_cuda -ltorch_cpu

$(OUT)/objects/%.o: csrc/%.cpp $(wildcard csrc/*.h csrc/*/*.h)
	mkdir -p $(@D) && $(CXX) $(CXXFLAGS) -c -o $@ $<

$(OUT)/%: package/%
	mkdir -p $(@D) && cp $< $@
