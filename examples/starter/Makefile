CXXFLAGS += -O2 $(shell pkg-config --cflags lacuna)
LDLIBS += $(shell pkg-config --libs lacuna)

starter: main.cc
	$(CXX) $(CXXFLAGS) $< $(LDLIBS) -o $@
