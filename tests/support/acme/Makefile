# Builds the test device into the environment of PYTHON, whose torch it is then tied to.
SITE := $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('platlib'))")
HEADERS := $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('include'))")
OBJECTS := $(patsubst csrc/%.cpp,$(SITE)/_acme_objects/%.o,$(wildcard csrc/*.cpp))
CXXFLAGS := -std=c++20 -fPIC -DUSE_DISTRIBUTED -isystem $(SITE)/torch/include -isystem $(HEADERS)

$(SITE)/_acme.so: $(OBJECTS)
	$(CXX) -shared -o $@ $^ -L$(SITE)/torch/lib -lc10 -ltorch_cpu -Wl,-rpath,$(SITE)/torch/lib

$(SITE)/_acme_objects/acmeccl.o: CXXFLAGS += -O2 -fwrapv
$(SITE)/_acme_objects/%.o: csrc/%.cpp $(wildcard csrc/*.h)
	mkdir -p $(@D) && $(CXX) $(CXXFLAGS) -c -o $@ $<
