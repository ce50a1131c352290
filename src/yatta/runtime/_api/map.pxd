from yatta.runtime._submit.item_call cimport ItemCall
